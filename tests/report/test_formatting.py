from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from pytest_conformal.report.formatting import format_coverage, format_lower_bound
from pytest_conformal.report.markup import make_anchor, render_tag
from pytest_conformal.report.svg import LinearScale

FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)


@given(st.floats(0, 1))
def test_lower_bound_is_never_rounded_up(bound):
    assert bound - 0.0101 < float(format_lower_bound(bound)) <= bound


def test_lower_bound_near_1_has_more_digits():
    assert [format_lower_bound(bound) for bound in (0.7299, 0.99862)] == ["0.72", "0.998"]


def test_lower_bound_is_not_rounded_below_required_coverage_that_it_reaches():
    assert format_lower_bound(0.8591, 0.855) == "0.859"
    assert format_lower_bound(0.8491, 0.855) == "0.84"


def test_coverage_outside_region_differs_from_bound():
    assert (
        format_coverage(SimpleNamespace(coverage=0.89996, acceptance_region=(0.9, 1.0)))
        == "0.89996"
    )


def test_strings_are_escaped_in_content_and_attributes():
    html = render_tag("p", "a<b", [render_tag("i", "&")], title='"><x')
    assert html == '<p title="&quot;&gt;&lt;x">a&lt;b<i>&amp;</i></p>'


def test_similar_names_have_distinct_anchors():
    names = ["a b", "a_b", "a_20_b", "a-b", "a.b", "ä"]
    assert len(set(map(make_anchor, names))) == len(names)


@given(FINITE_FLOATS, FINITE_FLOATS, FINITE_FLOATS)
def test_scale_and_ticks_are_valid_for_any_finite_range(first_bound, second_bound, value):
    scale = LinearScale(min(first_bound, second_bound), max(first_bound, second_bound), 0, 100)
    assert 0 <= scale(value) <= 100
    assert 1 <= len(scale.compute_ticks()) <= 7
