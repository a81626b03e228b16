import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dibs.errors import ConfigError
from dibs.stores import open_store
from dibs.stores.contract import Settings
from dibs.stores.urls import prefix, redact


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://ann:hunter2@host:6379/0", "redis://ann:***@host:6379/0"),
        ("redis://:hunter2@host", "redis://:***@host"),
        ("redis://hunter2@host", "redis://***@host"),
        ("postgresql://host/db?password=hunter2&user=ann", "postgresql://host/db?password=***&user=ann"),
        ("redis://host:6379/0", "redis://host:6379/0"),
        ("sqlite:////home/a@b:c/queue.db", "sqlite:////home/a@b:c/queue.db"),
    ],
)
def test_a_url_is_shown_with_all_but_its_password(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize(
    "template",
    [
        "redis://ann:{}@host/0",
        "ann:{}@host",
        "redis:/ann:{}@host",
        "sqlite://ann:{}@host/db",
        "postgresql://ann:pw@host/db?sslpassword={}",
        "unix:///run/redis.sock?PASSWORD={}",
        "sqlite:///queue.db?password={}",
        "host=db password='{} hunter2'",
        "host=db password='a\\' {}'",
    ],
)
@pytest.mark.parametrize("glue", ["", "@", "/", "?", "#", ":", "://"])
def test_no_part_of_a_password_is_shown(template, glue):
    assert "hunter2" not in redact(template.format(f"hunter2{glue}hunter2"))


@pytest.mark.parametrize("url", ["mysql://ann:hunter2@host", "ann:hunter2@host", "queue.db", "redis", ""])
def test_an_unknown_scheme_is_refused_with_the_known_ones(url):
    with pytest.raises(ConfigError, match=r"url: .* unknown scheme; use memory://") as refusal:
        open_store(Settings(url, "dibs"))
    assert "hunter2" not in str(refusal.value)


def test_prefixes_never_change_since_stored_tasks_live_under_them():
    assert (prefix("dibs"), prefix("shop2")) == ("dibs", "dibs_shop2")
    assert prefix("Shop") == "dibs_shopx_d00aae6b7fbf77a4"


NAMESPACES = st.text("aA_x-é", max_size=4) | st.text(max_size=80) | st.just("dibs")


@settings(derandomize=True, database=None, deadline=None)
@given(NAMESPACES, NAMESPACES)
def test_prefixes_are_short_identifiers_that_never_overlap(one, other):
    assert re.fullmatch(r"[a-z][a-z0-9_]{3,32}", prefix(one))
    assert f"{prefix(one)}__".startswith(f"{prefix(other)}__") == (one == other)
