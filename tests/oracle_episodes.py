"""Helpers for tests that run an `OracleEpisode`."""

from alfred_ext.agents.imitation.oracle_episode import OracleEpisode
from alfred_ext.data.actions import STOP
from alfred_ext.perception.simulated_errors import ErrorRates
from seq2seq.observation_schema import OBJECTS, TARGET_OFFSET, ObjectColumn

NO_ERRORS = ErrorRates(0, 0, 0)


def start_episode(trajectory):
    """Return an `OracleEpisode` whose navigator receives true images."""
    return OracleEpisode(trajectory, error_rates=NO_ERRORS)


def follow_oracle(episode, stop_action=STOP):
    while episode.labels.action not in (stop_action, None) and len(episode) < 300:
        episode.execute_as_agent(episode.labels.action, episode.labels.target)


def get_target_rows(episode, target, array_name=OBJECTS):
    """Return the rows of `target`, at most one, in the array `array_name` of the latest observation."""
    arrays = episode.observations[-1]
    return arrays[array_name][arrays[OBJECTS][:, ObjectColumn.TARGET] == target - TARGET_OFFSET]
