import pytest

import dqn_cartpole


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(dqn_cartpole.Run, "draw_curves", lambda *_: None)

    def run(flags, name="run", script=dqn_cartpole):
        small = "--smoke --hidden-size 32 --batch-size 64 --eval-episodes 3"
        script.main(["--run-dir", str(tmp_path / name), *small.split(), *flags.split()])
        return tmp_path / name

    return run
