import pytest
import torch
from msgspec.structs import replace

from seq2seq.checkpoint import LAST_CHECKPOINT_FILE, create_checkpoint, load_checkpoint
from seq2seq.evaluation import METRIC
from seq2seq.optimizers import compute_learning_rate
from seq2seq.settings import TrainingSettings
from seq2seq.trainer import Trainer


def test_step_schedule_divides_by_ten():
    settings = TrainingSettings(rate=0.5, decay_epochs=2)
    learning_rates = [
        compute_learning_rate(settings, epoch, batch_index, 7)
        for epoch, batch_index in [(0, 0), (1, 6), (2, 0), (4, 3)]
    ]
    assert learning_rates == pytest.approx([0.5, 0.5, 0.05, 0.005])


def test_linear_schedule_warms_up_and_decays_to_zero():
    settings = TrainingSettings(rate=2, schedule="linear", epochs=2)
    learning_rates = [
        compute_learning_rate(settings, *divmod(step, 100), 100) for step in (0, 2, 6, 100, 199)
    ]
    assert learning_rates == pytest.approx([2 / 6, 1, 1.94, 1, 0.01])


def test_extra_examples_lengthen_epochs_and_resume_exactly(
    vocabulary, shapes, model_settings, examples, tmp_path
):
    settings = TrainingSettings(epochs=3, batch_size=1, rate=0.01, schedule="linear")

    def run_trainer(checkpoint):
        trainer = Trainer(
            checkpoint, examples[:2], {}, "", tmp_path, extra_examples=lambda epoch: examples[2 : 2 + epoch]
        )
        return list(trainer.run())

    uninterrupted_checkpoint = create_checkpoint(vocabulary, shapes, model_settings, settings, {})
    reports = run_trainer(uninterrupted_checkpoint)
    assert [report.step for report in reports if report.scores is not None] == [2, 5, 9]
    assert [report.epochs for report in reports[4:]] == [2, 2.25, 2.5, 2.75, 3]
    assert sum(report.actions for report in reports[5:]) == sum(
        len(example.actions) for example in examples[:4]
    )

    run_trainer(create_checkpoint(vocabulary, shapes, model_settings, replace(settings, max_steps=2), {}))
    for max_steps in (4, 8, None):
        resumed_checkpoint = load_checkpoint(tmp_path / LAST_CHECKPOINT_FILE)
        resumed_checkpoint.header.training = replace(settings, max_steps=max_steps)
        assert run_trainer(resumed_checkpoint)[-1].step == (max_steps or 9)
    torch.testing.assert_close(
        resumed_checkpoint.agent.state_dict(), uninterrupted_checkpoint.agent.state_dict(), rtol=0, atol=0
    )


def test_early_stopping_counts_epochs_since_the_best_score(
    vocabulary, shapes, model_settings, examples, tmp_path, monkeypatch
):
    scores = iter([1, 0, 3, 2, 1, 9])
    monkeypatch.setattr("seq2seq.trainer.evaluate", lambda *_: {METRIC: next(scores)})
    settings = TrainingSettings(epochs=9, batch_size=1, early_stopping_epochs=2)
    checkpoint = create_checkpoint(vocabulary, shapes, model_settings, settings, {})
    list(Trainer(checkpoint, examples[:2], {"valid": examples}, "valid", tmp_path).run())
    assert (checkpoint.header.progress.epoch, checkpoint.header.progress.best_step) == (5, 6)


def test_validation_follows_its_interval_and_the_last_epoch(
    vocabulary, shapes, model_settings, examples, tmp_path
):
    settings = TrainingSettings(epochs=5, batch_size=2, validation_epochs=2)
    checkpoint = create_checkpoint(vocabulary, shapes, model_settings, settings, {})
    reports = Trainer(checkpoint, examples[:2], {"valid": examples}, "valid", tmp_path).run()
    assert [report.epochs for report in reports if report.scores] == [2, 4, 5]


def test_a_run_that_is_shortened_to_an_unvalidated_epoch_gets_a_best_checkpoint(
    vocabulary, shapes, model_settings, examples, tmp_path
):
    settings = TrainingSettings(epochs=5, batch_size=2, validation_epochs=5)
    checkpoint = create_checkpoint(vocabulary, shapes, model_settings, settings, {})
    next(Trainer(checkpoint, examples[:2], {"valid": examples}, "valid", tmp_path).run())
    checkpoint.header.training = replace(settings, epochs=1)
    assert not list(Trainer(checkpoint, examples[:2], {"valid": examples}, "valid", tmp_path).run())
    assert checkpoint.header.progress.best_step == 1


def test_each_example_is_mirrored_in_one_of_two_epochs(
    vocabulary, shapes, model_settings, examples, tmp_path
):
    settings, mirrored_ids = TrainingSettings(epochs=2, batch_size=2, mirrored_share=0.5), []
    checkpoint = create_checkpoint(vocabulary, shapes, model_settings, settings, {})
    list(
        Trainer(
            checkpoint,
            examples,
            {},
            "",
            tmp_path,
            mirror=lambda example: mirrored_ids.append(id(example)) or example,
        ).run()
    )
    assert sorted(mirrored_ids) == sorted(map(id, examples))
