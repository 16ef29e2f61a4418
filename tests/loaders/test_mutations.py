"""The first seeds of benchmarks/mutation_survey.py."""

from collections import Counter

from tests.loaders.mutations import is_refused, mutant, sound_samples, torch_samples


def test_damaged_files_give_a_result_or_one_line(tmp_path_factory):
    samples = sound_samples(tmp_path_factory.mktemp("sound"))
    assert not any(is_refused(sample.options | sample.files) for sample in samples[-3:])
    folder = tmp_path_factory.mktemp("damaged")
    refusals = Counter()
    for seed in range(120):
        arguments, kind = mutant(samples, seed, folder)
        refusals[kind] += is_refused(arguments)
    assert min(refusals[kind] for kind in ("bytes", "attributes", "configs", "shapes")) > 5


def test_damaged_files_of_torch_give_a_result_or_one_line(tmp_path_factory):
    samples = torch_samples(tmp_path_factory.mktemp("sound"))
    assert not any(is_refused(sample.options | sample.files) for sample in (samples[0], *samples[-4:]))
    folder = tmp_path_factory.mktemp("damaged")
    refusals = Counter()
    for seed in range(60):
        arguments, kind = mutant(samples, seed, folder)
        refusals[kind] += is_refused(arguments)
    assert min(refusals[kind] for kind in ("bytes", "configs", "ops", "pickles")) > 2
