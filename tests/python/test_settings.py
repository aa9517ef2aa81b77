"""Other spellings of a setting's value."""

import pytest

from harness import raises
from relay import Relay
from tensorferry import Agent


@pytest.mark.parametrize("text", ["0.3", "0.3s", " 0.3 S", "300ms", "0.005m", "0.005min"])
def test_a_timeout_may_have_a_unit(monkeypatch, text):
    monkeypatch.setenv("TENSORFERRY_TIMEOUT", text)
    with Agent(paths="tcp") as agent, Agent(paths="tcp") as other, Relay(other.metadata()) as relay:
        relay.to_owner = lambda data, ends: b""
        assert "within 0.3 s" in agent.add_peer(relay.metadata).paths()[-1].reason


@pytest.mark.parametrize("text", ["s", "30 days", "30ss", "-1s", "1h30m"])
def test_other_units_are_refused(text):
    with raises("INVALID_ARGUMENT", "unit ms, s, min or h"):
        Agent(timeout=text)


@pytest.mark.parametrize(("level", "warns"), [("WARN", True), ("Trace", True), ("FATAL", False), ("none", False)])
def test_log_levels_as_other_libraries_name_them(monkeypatch, capfd, level, warns):
    monkeypatch.setenv("TENSORFERRY_LOG", level)
    with Agent() as agent, Agent(paths="tcp", log="off") as other:
        region = other.register(bytearray(8))
        agent.read(agent.prepare(agent.register(bytearray(8))), agent.add_peer(other.metadata()).prepare(region)).wait()
    assert ("slower path" in capfd.readouterr().err) == warns
