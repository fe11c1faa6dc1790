import pytest

import dqn_cartpole


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(dqn_cartpole.Run, "draw_curves", lambda self: None)

    def run(flags, name="run"):
        dqn_cartpole.main(["--smoke", "--run-dir", str(tmp_path / name), *flags.split()])
        return tmp_path / name

    return run
