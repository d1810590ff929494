"""An action's `approval` and an identity's `jwt_claims`, as settings."""

import pytest

from agent_reach_hosting import settings_file, truncation
from agent_reach_hosting.claims import identities_of
from agent_reach_hosting.settings import conditions
from agent_reach_hosting.settings_file import SettingsError

LARGE = "amount > `100`"


@pytest.mark.parametrize(
    ("condition", "params", "expected"),
    [
        (LARGE, {"amount": 100}, False),
        (LARGE, {"amount": 100.5}, True),
        (LARGE, {}, None),
        (LARGE, [], None),
        (LARGE, {"amount": "9"}, None),
        (LARGE, {"amount": True}, None),
        (LARGE, {"amount": 1, "Amount": 900}, None),
        ("a > b", {"a": "1000", "b": "9"}, None),
        ("!(amount < `100`)", {"amount": 5}, False),
        ("!verified", {"verified": "no"}, None),
        (f"{LARGE} && urgent", {"amount": 5}, None),
        (f"{LARGE} && urgent", {"amount": 500, "urgent": False}, False),
        (f"{LARGE} || urgent", {"urgent": False}, None),
        ("kind == 'wire'", {"kind": ["wire"]}, None),
        ("contains(['RUB'], currency)", {"currency": "EUR"}, False),
        ("contains(['RUB'], currency)", {"currency": ["RUB"]}, None),
        ("contains(keys(@), 'discount')", {}, False),
        ("contains(keys(@), 'discount')", {"Discount": 5}, None),
        ("contains(keys(@), 'discount')", {"discount[percent]": 5}, None),
        ("not_null(amount, `0`) > `100`", {}, None),
        ("to_number(amount) > `100`", {"amount": "nan"}, None),
        ("abs(amount) > `100`", {"amount": "5"}, None),
        ("sum(items[].price) > `100`", {"items": [{"price": 1}, {"price": 2}]}, False),
        ("sum(items[].price) > `100`", {"items": [{"price": 1}, {}]}, None),
        ("length(items[?price > `100`]) > `0`", {"items": [{"price": 1}]}, False),
        ("length(items[?price > `100`]) > `0`", {"items": [{"price": "900"}]}, None),
        ("max_by(items, &price).price > `100`", {"items": [{"price": 900}]}, True),
    ],
)
def test_a_condition_is_false_only_when_every_operand_is_fit(condition, params, expected):
    conditions.names_read(condition)
    try:
        found = conditions.is_met(condition, params)
    except conditions.Undecidable:
        found = None
    assert found is expected


def settings_with(approval, spare="{}"):
    text = f"""
jwt: {{issuer: i, audience: a, key: {"k" * 32}}}
agents:
  - {{id: gone, enabled: false}}
  - {{id: finance, roles: [approver], jwt_claims: {{groups: finance, verified: true}}}}
  - {{id: legal, roles: [approver], jwt_claims: {{realm.roles: legal}}}}
targets:
  - {{id: spare, base_url: "http://spare.test", actions: {{pay: {spare}}}}}
  - id: bank
    base_url: http://bank.test
    fallback: spare
    redact: [pin]
    actions:
      pay:
        params_schema: {{properties: {{amount: {{}}, pin: {{}}}}}}
        approval: {approval}
"""
    return settings_file.parse(text.encode(), "server.yaml", {})


@pytest.mark.parametrize(
    ("approval", "spare", "complaint"),
    [
        ("", "{}", "approval: expected `key: value` lines"),
        ("{when: amount > 100}", "{}", "backticks"),
        ("{when: amount > '100'}", "{}", "only numbers have an order"),
        ("{when: amuont > `100`}", "{}", "no 'amuont' here"),
        ("{when: '`false`'}", "{}", "reads no parameter"),
        ("{when: 'amount[?@ > `1`]'}", "{}", "must give true or false"),
        ("{by: [finanse]}", "{}", "no identity 'finanse'"),
        ("{by: [gone]}", "{}", "lacks the role approver"),
        ("{editable: [sum]}", "{}", "no 'sum' here"),
        ("{editable: [pin]}", "{}", "no approver can see it"),
        ("{when: amount > `9`}", "{approval_required: true}", "in other cases at spare"),
        ("{by: [finance]}", "{approval: {by: [legal]}}", "closed to the approver finance"),
        ("{editable: [amount]}", "{approval: {}}", "keeps amount from being edited"),
    ],
)
def test_a_mistake_in_an_approval_is_refused_at_load(approval, spare, complaint):
    with pytest.raises(SettingsError) as refusal:
        settings_with(approval, spare)
    assert complaint in refusal.value.detail


def test_a_file_that_ends_within_a_condition_is_seen_to_be_half_written():
    start = b"targets:\n- id: a\n  actions:\n    pay:\n      approval:\n        when: large\n"
    assert truncation.ends_in_mid_entry(start, start + b"          || foreign\n")


def test_a_jwt_stands_for_the_identities_whose_claims_it_has():
    settings = settings_with("{}")

    def found(sub="dana", **claims):
        return [each.id for each in identities_of({"sub": sub, **claims}, settings)]

    member = {"groups": ["staff", "finance"], "verified": True}
    assert found(**member) == found(groups="finance", verified=True) == ["finance"]
    assert found(**member, realm={"roles": ["legal"]}) == ["finance", "legal"]
    assert found(groups=["finance"]) == found(groups="finance-interns", verified=True) == []
    assert found("finance") == []
    assert found("gone", **member) == ["gone"]
