import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.protocol.tasks import Error, Task, TaskRecord
from agent_reach_router.journal import searchable
from agent_reach_router.journal.words import Phrases, terms_of

# A text, what finds it, and what does not.
SAMPLES = [
    (
        "Refund for ACME GmbH",
        ["acme", "GMBH refund", "ＡＣＭＥ", "\ufeffacme\r\n"],
        ["acm", "acme inc"],
    ),
    ("Crème brûlée, Straße, Łódź", ["creme BRULEE", "cre\u0300me", "strasse", "lodz"], ["crem"]),
    ("İSTANBUL ışık ΟΔΌΣ Ёлка", ["istanbul", "ISIK", "οδος", "елка"], ["елк"]),
    (
        "请给北京的客户退款1042元",
        ["北京", "客户退款", "款", "1042", "退款1042"],
        ["京北", "北京客户"],
    ),
    ("東京でガスの請求書を再送", ["請求書", "ｶﾞｽ", "東京 再送"], ["カス", "京都"]),
    ("ขอคืนเงินสำหรับคำสั่งซื้อ", ["คืนเงิน", "คำสั่งซื้อ", "คำสั่ง\u200bซื้อ"], ["คนเงน", "ส่งของ"]),
    ("서울에서 환불을 요청", ["서울", "환불"], ["부산"]),
    ("أُرِيدُ إلغاء الطلب ٤٥٦", ["اريد", "طلب", "الغاء", "الطـلب", "456"], ["طالب"]),
    ("मुझे रिफ़ंड चाहिए, किताब", ["रिफंड", "किताब", "चाहिए"], ["कताब", "किता"]),
    ("ann.lee@acme.com, bob@other.org", ["Ann.Lee@ACME.com", "acme.com"], ["bob@acme.com"]),
    ("order ORD-1042/7 of 2099", ["ord-1042", "#1042", "ORD_1042"], ["ORD-2099", "104"]),
    ("this AND that", ['"this', "that*", "(this) and", "-that"], ["this OR that", "th*", "%", '"']),
]


def is_found(query, *texts):
    """By the index, and by the check that follows it."""
    phrases = Phrases(query)
    return phrases.terms <= terms_of(" ".join(texts)) and phrases.are_in(texts)


@pytest.mark.parametrize(("text", "hits", "misses"), SAMPLES)
def test_a_text_is_found_by_its_words_as_people_type_them(text, hits, misses):
    assert [each for each in hits + misses if is_found(each, text)] == hits


@given(st.lists(st.text() | st.text("aé\u0301 -ال北京คืเ\u200bｶﾞ가1"), min_size=1), st.data())
def test_any_part_between_spaces_finds_its_text(parts, data):
    query = data.draw(st.sampled_from(parts))
    assert is_found(query, " ".join(parts)) == bool(terms_of(query))


def texts_of(payload):
    request = Task(payload=payload)
    record = TaskRecord(
        task_id="t", state="queued", context={}, request=request, identity_id="a", created_at=None
    )
    return searchable.task_texts(record)


def test_escapes_in_json_part_words_and_add_none():
    texts = texts_of({"note": 'one\ntwo\t"three"\x00four C:\\new', "n": 1042})
    assert terms_of(" ".join(texts)) == {
        *["note", "one", "two", "three", "four", "c", "new", "n", "1042"]
    }


def test_a_long_document_hides_no_field_beside_it_and_is_indexed_only_in_part():
    document = "opening " + "é" * 10**6 + " closing"
    texts = texts_of({"a": {"file": document, "to": "ACME"}, "b": [document], "id": "ORD-7"})
    assert is_found("acme ORD-7 opening", *texts) and not is_found("closing", *texts)
    assert len("".join(texts).encode()) < 1.1 * searchable.MAX_BYTES


@pytest.mark.parametrize(
    ("detail", "pattern"),
    [
        ("order ORD-1042 took 3.5 s.", "order … took … s."),
        ("no customer 'Ann Lee' (ann.lee@acme.com)", "no customer … (…)"),
        ("KeyError: 'email'\nTraceback", "KeyError: 'email'"),
        ("it can't, and won't: HTTP 503 after 503 ms", "it can't, and won't: HTTP 503 after … ms"),
        ("订单1042不存在", "订单…不存在"),
    ],
)
def test_a_cause_leaves_out_what_is_particular_to_one_failure(detail, pattern):
    assert searchable.Failure("skill", Error("broke", detail)).pattern == pattern


@pytest.mark.parametrize("how", ["queued: check is failing on every instance", "running"])
def test_a_timeout_is_grouped_by_the_error_that_led_to_it(how):
    detail = f"the task's time ran out while hop 1 was {how}; the last error was broke: no row 7"
    assert searchable.Failure("check", Error("task_timeout", detail)).pattern == "broke: no row …"
