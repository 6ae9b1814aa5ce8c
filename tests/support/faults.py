"""Ways for a DALI pipeline to go wrong. Each takes a run's real outputs."""

from dali_pipelines.engine.pipeline import Pipeline


def zeroed(outputs):
    return {name: tensor * 0 for name, tensor in outputs.items()}


def last_zeroed(outputs):
    for name in outputs.keys() - {"label", "times", "shape"}:
        outputs[name][-1] = 0
    return outputs


def raises(_):
    raise RuntimeError("CUDA error 700: an illegal memory access was encountered")


def full(_):
    raise RuntimeError("Can't allocate 67108864 bytes on device 0.")


FAULTS = {
    "zeroes": zeroed,
    "zeroes a sample": last_zeroed,
    "raises": raises,
    "is full": full,
}


def inject(monkeypatch, fault, runs=None, fed=None):
    """Into the `runs` with these numbers, or all, of the pipelines that take the input `fed`.

    Returns a list that notes each run.
    """
    events, count, run = [], iter(range(10**9)), Pipeline.run

    def faulty(pipeline, feeds):
        outputs = run(pipeline, feeds)
        if fed and fed not in feeds:
            return outputs
        is_hit = runs is None or next(count) in runs
        events.append("fault" if is_hit else "ran")
        return fault(outputs) if is_hit else outputs

    monkeypatch.setattr(Pipeline, "run", faulty)
    return events
