"""What is read from a response, and whether it matches the key."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.accuracy.parsing import choices, numbers, phrases
from bench.accuracy.records import Record
from bench.accuracy.scoring import mark
from bench.accuracy.tasks import TASKS

OPTIONS = {"A": "red", "B": "dark red", "C": "$1,200", "D": "It does not change."}


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (r"(A) fails the test, and so does (B). Final answer: \boxed{C}", "C"),
        ("<think>It could be (A).</think> **Answer: D**", "D"),
        ("Since x < 3, the answer is B.", "B"),
        ("A careful look is needed.", None),
        ("", None),
        # Markup.
        (r"$\boxed{\text{(B)}}$", "B"),
        (r"The answer is \(\boxed{\textbf{C. }1200}\).", "C"),
        ("**Final Answer:**\n\n*B*", "B"),
        ("### Answer\nC", "C"),
        ('{"answer": "D"}', "D"),
        ("(A) is close. <answer>C</answer>", "C"),
        ("<|begin_of_box|>B<|end_of_box|>", "B"),
        ("\u7b54\u6848\uff1a\uff08\uff23\uff09", "C"),
        ("answer: c", "C"),
        ("Answer: B<|im_end|>", "B"),
        # Thinking.
        ("The answer is A.</think>B", "B"),
        ("<think>The answer is A.", None),
        ("<thinking>(A)</thinking> B", "B"),
        # The last statement wins, over later mentions too.
        ("The answer is A. Wait, that is wrong. The answer is C.", "C"),
        ("The answer is A. On reflection, (C) is the correct answer.", "C"),
        ("The answer is B. Option (D) is a common trap.", "B"),
        ("The answer is B. I hope that this answer is helpful.", "B"),
        ("Answer: A because it is brighter", "A"),
        ("I would choose option D.", "D"),
        ("B is correct.", "B"),
        ("I think it's B.", "B"),
        ("Answer - [[B]]", "B"),
        # Letters that are words.
        ("The answer is a matter of taste.", None),
        ("Answer: A dark red", "B"),
        ("Answer: I cannot tell.", None),
        ("Vitamin D and point B are shown here.", None),
        ("P(A) and f(B) are given.", None),
        # Bare answers.
        (" b. ", "B"),
        ("C) $1,200", "C"),
        ("(B) dark red. It is darker than (A).", "B"),
        ("Consider (A) and (B).\nD", "D"),
        # The option's text or value.
        ("Dark red", "B"),
        ("The colour is dark red.", "B"),
        (r"\boxed{1200.0}", "C"),
        ("It costs $1,200.50 in the end.", None),
        ("It is covered and reduced.", None),
        ("We find that it does not change.", "D"),
        # Denials and discussion.
        ("The answer is not (A).", None),
        ("It is (C), not (A).", "C"),
        ("The answer is (B), and (A) is wrong.", "B"),
        ("(A) is incorrect, but (B) fits.", "B"),
        ("(A) fails the test, and so does (B).", None),
        ("(A) is too light. Therefore, we take (B).", "B"),
        ("The colour is (B). Others are (A) and (C).", "B"),
        # No single option.
        ("The answer is A or B.", None),
        ("The answer is A or B depending on the light.", None),
        ("Answer: A, C", None),
        ("Answer: A/B", None),
        ("The answer is (A) red or (B) dark red.", None),
        ("(A) red\n(B) dark red\n(C) $1,200", None),
        ("A is correct. B is correct.", None),
        ("Answer: E", None),
        ("(A) is close.\nAnswer: 17", None),
        ("The answer is A. No, wait.\nAnswer: none of these", None),
    ],
)
def test_choice(response, expected):
    assert choices.parse(response, OPTIONS) == expected


def test_a_label_wins_over_an_option_that_is_a_letter():
    assert choices.parse("Answer: A", {"A": "B", "B": "A"}) == "A"


def test_options_that_differ_only_in_case():
    assert choices.parse("Answer: aa", {"A": "AA", "B": "Aa", "C": "aa"}) == "C"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Answer: $1,234.50", "1234.5"),
        ("Answer: -$5", "-5"),
        ("Answer: \u22123 volts", "-3"),
        (r"\boxed{\frac{3}{4}}", "0.75"),
        (r"\boxed{70{,}000}", "70000"),
        (r"Answer: 1.5 \times 10^{-3}", "0.0015"),
        ("Answer: 2e3", "2000"),
        (r"Answer: $120^{\circ}$", "120"),
        (r"**Answer:** 12.5\%", "12.5%"),
        ("Answer: 18 eggs in 2 days", "18"),
        ("Answer: 3 + 4 = 7", "7"),
        ("Answer: x_1 = 9 m^2", "9"),
        ("She has 3 left.\n#### 72", "72"),
        ("Two.", "2"),
        ("In 2019 there were 5. So the total for 2020 is 60 (up by 55).", "60"),
        ("The answer is 4. No, the answer is 5. That took 2 tries.", "5"),
        ("Answer: 3 or 4", None),
        ("Answer: 3-4", None),
        ("Answer: 3 + 4", None),
        ("Answer: 1,5", None),
        ("Answer: 2^3", None),
        (r"\boxed{2\sqrt{3}}", None),
        (r"\boxed{\sqrt{3}}", None),
        ("Answer: 1/0", None),
        ("Answer: 9e999", None),
        ("It is not 7.", None),
        ("We saw 3, 5 and 8 on the chart.", None),
        ("There are 3 boxes. I cannot go on.", None),
        ("The answer is 3. No, wait.\nAnswer: unknown", None),
        ("", None),
    ],
)
def test_number(response, expected):
    found = numbers.parse(response)
    assert (found and str(found)) == expected


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "${:,}.00", "**{}**."]))
def test_any_integer_is_read_back(value, form):
    assert numbers.parse("Of 2 ways, take 1.\nAnswer: " + form.format(value)).value == value


def test_a_cut_off_response_counts_only_if_it_stated_its_answer():
    assert choices.parse("Consider (B), whose", OPTIONS, cut_off=True) is None
    assert choices.parse("The answer is (B), whose", OPTIONS, cut_off=True) == "B"
    assert numbers.parse("So far the sum is 12", cut_off=True) is None
    assert numbers.parse("Answer: 12", cut_off=True) is None
    assert numbers.parse("Answer: 12\nTo check, we", cut_off=True).value == 12
    assert phrases.parse("Spain has the", cut_off=True) is None


@pytest.mark.parametrize(
    ("task", "key", "response", "correct"),
    [
        ("mmmu", "2.83", "Answer: 2.828 A", True),
        ("mmmu", "2.83", "Answer: 2.82", False),
        ("mmmu", "0.03", "Answer: 0.033", True),
        ("mmmu", "0.001", "Answer: 0.004", False),
        ("mmmu", "1/64", "Answer: 0.0156", True),
        ("mmmu", "2000000", "Answer: $2 million", True),
        ("mmmu", "5", "It could be 5, 6 or 7.", False),
        ("mmmu", ["Lyon", "France"], "This is France. It is large.", True),
        ("mmmu", "France", "This is not France.", False),
        ("mmmu", "$NaCl$", r"Answer: $\mathrm{NaCl}$", True),
        ("mmmu", "ion", "Answer: fusion", False),
        ("mmmu", "A", "Point A is the peak.", True),
        ("mmmu", "A", "A peak is at point B.", False),
        ("chartqa", "40", "Answer: 42", True),
        ("chartqa", "40", "Answer: 42.1", False),
        ("chartqa", "-1", "Answer: -1.05", True),
        ("chartqa", "0", "Answer: 0.0", True),
        ("chartqa", "0", "Answer: 0.01", False),
        ("chartqa", "62", "Answer: 62%", True),
        ("chartqa", "0.62", "Answer: 62%", True),
        ("chartqa", "0.62", "Answer: 62", False),
        ("chartqa", "Yes", "Answer: yes.", True),
        ("chartqa", "Spain", "Answer: Spain or Italy", False),
        ("chartqa", "U.S. Army", "Answer: U.S. Army", True),
        ("chartqa", "2019/20", "Answer: 2018/19", False),
        ("chartqa", "2019/20", "Answer: 2019/20", True),
        ("chartqa", "2019/20", "Answer: 2020/21", False),
        ("chartqa", "[2014, 2016]", "Answer: 2014, 2016", True),
        ("gsm8k", "1,000", "Answer: $1000.00", True),
        ("gsm8k", "1,000", "Answer: 1001", False),
    ],
)
def test_open_questions(task, key, response, correct):
    record = Record(id="q", question_type="open", answer=key, response=response)
    assert mark(TASKS[task], record).correct is correct


FRAGMENTS = [*"ABE(){}$*_.,:/^-=%\n 019", r"\boxed{", r"\frac", "Answer:", "is ", "</think>", "red"]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)).map("".join), st.booleans())
def test_noise_gives_an_option_or_nothing_and_never_hides_a_final_answer(noise, cut_off):
    assert choices.parse(noise, OPTIONS, cut_off=cut_off) in {*OPTIONS, None}
    assert isinstance(numbers.parse(noise, cut_off=cut_off), numbers.Number | None)
    assert phrases.parse(noise, cut_off=cut_off) != ""
    assert choices.parse(f"{noise}.\nSo.\nAnswer: C", OPTIONS, cut_off=cut_off) == "C"
