"""What the package raises, and what it warns of."""

import traceback


class Error(RuntimeError):
    """A run has failed.

    >>> try:
    ...     shardwise.train("run.json")
    ... except shardwise.Error as error:
    ...     print(error)
    """


class InputError(Error):
    """A config, the data or a model's folder is at fault. The message names the key or the file.

    >>> shardwise.train({"max_stepz": 3})  # raises InputError
    """


class Stopped(Error):
    """A signal from outside, such as Slurm's, has made the run save and stop. The same call resumes it.

    >>> try:
    ...     shardwise.train("run.json")
    ... except shardwise.Stopped:
    ...     sys.exit(75)
    """


class RunWarning(UserWarning):
    """The category of a run's warnings.

    >>> warnings.simplefilter("error", shardwise.RunWarning)
    """


def describe(error: BaseException) -> str:
    """For the other ranks, and for the library's message. Any exception but ours comes with its traceback."""
    text = str(error) if isinstance(error, Error) else "".join(traceback.format_exception(error)).rstrip()
    return text.encode(errors="replace").decode()
