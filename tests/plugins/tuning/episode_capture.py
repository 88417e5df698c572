"""Capture of the episodes that `vlbench.run` passes to a tuning adapter."""

from dataclasses import dataclass, replace

import vlbench

REQUIRED_INPUTS = ("pooled", "text", "text-tower", "image-tower")


def capture_episodes(view_count, **run_options):
    """Run a benchmark without a validation set, and return its episodes without `workdir`."""
    episodes = []

    @dataclass(frozen=True)
    class SpyAdapter(vlbench.AugmentingAdapter):
        def fit(self, episode):
            episodes.append(replace(episode, workdir=None))
            return vlbench.LinearPredictor(episode.prompts.means())

    spec = vlbench.Spec("spy", SpyAdapter(views=view_count), needs=REQUIRED_INPUTS)
    vlbench.run(adapters=spec, val_shots=0, progress=False, **run_options)
    return episodes
