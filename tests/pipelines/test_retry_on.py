"""`retry_on` and a dead letter's message look into groups and causes."""

import pytest

import dibs

pytestmark = pytest.mark.stores("memory")


def group(*members):
    return ExceptionGroup("several", members)


def raised_from(error, cause):
    error.__cause__ = cause
    return error


def while_handling(error, context):
    error.__context__ = context
    return error


def circular():
    error = ValueError()
    return raised_from(error, raised_from(KeyError(), error))


def death_of(queue, app, error, **options):
    @app.task(max_attempts=2, **options)
    def job():
        raise error

    with pytest.raises(dibs.TaskFailed) as failure:
        queue.finish(job.enqueue())
    return failure.value.task


@pytest.mark.parametrize(
    ("error", "rule", "retried"),
    [
        (group(ConnectionError()), ConnectionError, True),
        (group(group(ConnectionResetError()), dibs.Retry()), (KeyError, ConnectionError), True),
        (group(ConnectionError(), ValueError()), ConnectionError, False),
        (group(ValueError()), ExceptionGroup, True),
        (raised_from(ValueError(), group(ConnectionError())), ConnectionError, True),
        (raised_from(dibs.Fatal(), ConnectionError()), ConnectionError, False),
        (while_handling(ValueError(), ConnectionError()), ConnectionError, False),
        (circular(), ConnectionError, False),
        (group(OSError(5, "")), lambda error: error.errno == 5, True),
        (group(OSError(6, "")), lambda error: error.errno == 5, False),
        (raised_from(ValueError(), OSError()), lambda error: not isinstance(error, ValueError), False),
    ],
)
def test_what_is_retried(queue, app, error, rule, retried):
    assert death_of(queue, app, error, retry_on=rule).attempts == 1 + retried


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (raised_from(dibs.Retry(), OSError("down")), "the handler asked to be retried: OSError: down"),
        (while_handling(dibs.Retry(message="later"), OSError("down")), "later: OSError: down"),
        (raised_from(dibs.Fatal(), KeyError("sku")), "KeyError: 'sku'"),
        (raised_from(dibs.Fatal("no such item"), KeyError("sku")), "no such item"),
        (
            group(OSError("a"), group(OSError("a"), KeyError())),
            "several (2 sub-exceptions): OSError: a; KeyError",
        ),
    ],
)
def test_the_message_gives_the_reason(queue, app, error, message):
    assert death_of(queue, app, error).error.message == message
