import pytest

from trainer_sidecar.supervisor.command_line import PythonCall, is_torchrun, is_training_script, parse_python


@pytest.mark.parametrize(
    ("command", "is_script", "torchrun"),
    [
        ("python train.py -m x", True, False),
        ("/opt/conda/bin/python3.12 -u -m my.train", True, False),
        ("torchrun train.py", False, True),
        ("/venv/bin/python /venv/bin/torchrun train.py", False, True),
        ("python -mtorch.distributed.run train.py", False, True),
        ("python -m accelerate.commands.launch train.py", False, False),
        ("python -I train.py", False, False),
        ("python -c pass", False, False),
        ("python", False, False),
        ("pythonic train.py", False, False),
        ("bash run.sh", False, False),
    ],
)
def test_what_a_command_is(command, is_script, torchrun):
    assert (is_training_script(command.split()), is_torchrun(command.split())) == (is_script, torchrun)


def test_the_interpreters_options_are_told_from_the_scripts():
    call = parse_python(["python", "-uO", "-W", "ignore", "-Xdev", "train.py", "-u"])

    assert call == PythonCall("python", ("-uO", "-W", "ignore", "-Xdev"), False, "train.py", ("-u",))
