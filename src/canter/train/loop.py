"""The training loop. It samples and learns, and everything else is an extension."""

import contextlib
from collections.abc import Iterator, Sequence

from canter.train.call import Call
from canter.train.extension import Extension, phase_of
from canter.train.interrupts import exiting_on_sigterm
from canter.train.progress import Summary
from canter.train.runner import Runner


def train(runner: Runner, call: Call, extensions: Sequence[Extension]) -> Summary:
    """Takes rounds until the call's budget is spent, or an extension stops it."""
    measure = runner.timings.measure
    with exiting_on_sigterm(), runner.holding_folder(), _started(extensions, call):
        while call.goes_on:
            for extension in extensions:
                with measure(phase_of(extension)):
                    extension.before_round(call)
            if call.stopped_by:
                break
            progress = call.take_round()
            for extension in extensions:
                with measure(phase_of(extension)):
                    progress = call.amended(progress, extension.name, extension.after_round(progress))
            call.end_round()
    return call.summary()


@contextlib.contextmanager
def _started(extensions: Sequence[Extension], call: Call) -> Iterator[None]:
    """Starts the extensions, and finishes each that has started, however the block ends and whatever the others do."""
    started, error = [], None
    try:
        for extension in extensions:
            extension.start(call)
            started.append(extension)
        yield
    except BaseException as first:
        error = first
    for extension in started:
        try:
            extension.finish(call, error)
        except BaseException as later:
            if error is not None and isinstance(later, Exception):
                error.add_note(f"Then {extension.name} could not finish: {later}")
            else:
                error = later
    if error is not None:
        raise error
