"""The files per second with which a run ends."""

from potstill.artifact import Artifact
from potstill.pipeline.summary import SummaryBuilder
from potstill.runtime.opening import open_runner


def test_each_batch_size_has_run_before_the_timing_starts(plan, trained, monkeypatch, tmp_path):
    """A runtime may compile the model for each size, which would halve the figure."""
    passes, full_batch = [set()], []

    def watched(*arguments):
        runner = open_runner(*arguments)
        run = runner.run
        runner.run = lambda pixels, *more, **named: passes[-1].add(len(pixels)) or run(pixels, *more, **named)
        full_batch.append(runner.batch_size)
        return runner

    def one_pass(predictor, paths, count):
        passes.append(set())
        return len(predictor.predict([paths[0]] * count))

    monkeypatch.setattr("potstill.pipeline.summary.open_runner", watched)
    monkeypatch.setattr("potstill.pipeline.summary.files_per_second", one_pass)
    SummaryBuilder(plan, tmp_path, 0)._time_serving(Artifact.open(trained.model))
    assert passes[0] == {1, *full_batch}
