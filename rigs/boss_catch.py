"""A tiny game in a real window, for the example of another game in docs/dqn_hollow_knight.md.

    python -m rigs.boss_catch

Space drops a ball, and the arrows move a paddle under it. When the ball lands, a lamp in the top
left corner turns green for a catch, or red for a miss.
"""

import random

import pygame

WIDTH, HEIGHT, FRAME_RATE = 640, 360, 30
FALL, WALK = 8, 12  # pixels in a frame


def main() -> None:
    screen, clock = pygame.display.set_mode((WIDTH, HEIGHT)), pygame.time.Clock()
    pygame.display.set_caption("Catch")
    paddle, ball = pygame.Rect(0, HEIGHT - 60, 160, 30), pygame.Rect(0, HEIGHT, 40, 40)
    lamp = "red"
    while not any(event.type == pygame.QUIT for event in pygame.event.get()):
        keys = pygame.key.get_pressed()
        if keys[pygame.K_SPACE]:
            paddle.centerx, lamp = WIDTH // 2, "black"
            ball.midtop = random.randrange(60, WIDTH - 60), 20
        elif lamp == "black":
            paddle.x += WALK * (keys[pygame.K_RIGHT] - keys[pygame.K_LEFT])
            paddle.clamp_ip(screen.get_rect())
            ball.y += FALL
            if ball.bottom > paddle.top:
                lamp = "green" if ball.colliderect(paddle) else "red"
        screen.fill("black")
        for colour, box in (lamp, (0, 0, 20, 20)), ("white", paddle), ("yellow", ball):
            pygame.draw.rect(screen, colour, box)
        pygame.display.flip()
        clock.tick(FRAME_RATE)


if __name__ == "__main__":
    main()
