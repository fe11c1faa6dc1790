"""A tiny game in a real window, for the example of another game in docs/dqn_hollow_knight.md.

    python -m rigs.boss_catch

Space drops a ball, and the arrows move a paddle under it. When the ball lands, a lamp in the top
left corner turns green for a catch, or red for a miss.
"""

import random

import pygame

WIDTH = 640
HEIGHT = 360
FRAME_RATE = 30
FALL = 8  # pixels in a frame
WALK = 12  # pixels in a frame
MARGIN = 60  # from the paddle's top to the bottom edge, and at least from a ball to either side
DROP_Y = 20  # where a ball starts
LAMP_BOX = (0, 0, 20, 20)


def main() -> None:
    """Run the game until its window is closed."""
    screen = pygame.display.set_mode((WIDTH, HEIGHT))
    clock = pygame.time.Clock()
    pygame.display.set_caption("Catch")
    paddle = pygame.Rect(0, HEIGHT - MARGIN, 160, 30)
    ball = pygame.Rect(0, HEIGHT, 40, 40)  # out of sight until it is dropped
    lamp = "red"
    while not any(event.type == pygame.QUIT for event in pygame.event.get()):
        keys = pygame.key.get_pressed()
        if keys[pygame.K_SPACE]:
            paddle.centerx = WIDTH // 2
            lamp = "black"
            ball.midtop = random.randrange(MARGIN, WIDTH - MARGIN), DROP_Y
        elif lamp == "black":  # the ball is falling
            paddle.x += WALK * (keys[pygame.K_RIGHT] - keys[pygame.K_LEFT])
            paddle.clamp_ip(screen.get_rect())
            ball.y += FALL
            if ball.bottom > paddle.top:
                lamp = "green" if ball.colliderect(paddle) else "red"
        screen.fill("black")
        pygame.draw.rect(screen, lamp, LAMP_BOX)
        pygame.draw.rect(screen, "white", paddle)
        pygame.draw.rect(screen, "yellow", ball)
        pygame.display.flip()
        clock.tick(FRAME_RATE)


if __name__ == "__main__":
    main()
