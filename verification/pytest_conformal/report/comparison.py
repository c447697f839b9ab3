"""The HTML table of a model's interval widths and coverages, with one row per output and spec."""

from collections.abc import Iterator

from pytest_conformal.records.certificate import Certificate
from pytest_conformal.report import scope, widths
from pytest_conformal.report.examples import format_median_example
from pytest_conformal.report.formatting import (
    MISSING,
    VERDICT_SYMBOLS,
    format_coverage,
    format_number,
    format_sample_size,
)
from pytest_conformal.report.markup import (
    Content,
    Html,
    render_note,
    render_row,
    render_subtext,
    render_table,
    render_tag,
)

_MAX_ROW_COUNT = 36


def render_comparison(all_certificates: list[Certificate]) -> Iterator[Html]:
    """Specs without a common output have nothing to compare, so they get separate tables."""
    certificates = [certificate for certificate in all_certificates if certificate.coverage_cases]
    groups: list[tuple[set[str | None], list[Certificate]]] = []
    for certificate in certificates[:_MAX_ROW_COUNT]:
        outputs = {case.output for case, _ in certificate.coverage_cases}
        if not (group := next((group for group in groups if group[0] & outputs), None)):
            groups.append(group := (set(), []))
        group[0].update(outputs)
        group[1].append(certificate)
    for _, members in groups:
        yield from _render_group(members, has_spec_column=len(certificates) > 1)
    if len(certificates) > _MAX_ROW_COUNT:
        yield render_note(
            f"These are {_MAX_ROW_COUNT} of {len(certificates):,} specs. All are in results.json."
        )


def _render_group(certificates: list[Certificate], has_spec_column: bool) -> Iterator[Html]:
    cases = [case for certificate in certificates for case, _ in certificate.coverage_cases]
    splits = list(dict.fromkeys(case.split or "" for case in cases))
    outputs = list(dict.fromkeys(case.output or "" for case in cases))
    worst_outputs = set(scope.rank_outputs(*certificates)[: _MAX_ROW_COUNT // len(certificates)])
    header: list[Content] = [
        "Output",
        *["Spec"] * has_spec_column,
        ["Prediction → interval", render_subtext("for the median row")],
    ]
    header += [_render_split_heading(certificates, split) for split in splits]
    displayed_outputs = [output for output in outputs if output in worst_outputs]
    rows = _render_rows(certificates, splits, displayed_outputs, has_spec_column)
    yield render_table(header, rows, "figures")
    if len(certificates) > 1:
        units = dict.fromkeys(
            _list_score_conditions(certificate, output)[0]
            for certificate in certificates
            for output in displayed_outputs
            if widths.get_output_entry(certificate, output)
        )
        yield render_note(
            "Under each coverage: the mean half-width (±) and the interval score, in "
            f"{' or '.join(units)}. A lower score is better, but compare only rows "
            "with the same units, nominal coverage and sides."
        )
    if len(worst_outputs) < len(outputs):
        yield render_note(
            f"These are the {len(worst_outputs)} worst of {len(outputs):,} outputs. "
            "All are in results.json."
        )


def _list_score_conditions(certificate: Certificate, output: str) -> list[str]:
    """Return what two interval scores must share to be comparable. It is empty for `joint`."""
    record, entry = certificate.record_data, widths.get_output_entry(certificate, output)
    if not (record and entry):
        return []
    return [
        f"{entry.transform.replace('identity', 'physical')} units",
        f"nominal {record.confidence:g}",
        f"one-sided ({entry.tails})" if entry.tails in ("upper", "lower") else "",
    ]


def _render_rows(
    certificates: list[Certificate], splits: list[str], outputs: list[str], has_spec_column: bool
) -> Iterator[Html]:
    is_compared = len(certificates) > 1
    grouped_cases = [scope.group_by_split(certificate) for certificate in certificates]
    conditions = {
        (index, output): _list_score_conditions(certificate, output)
        for index, certificate in enumerate(certificates)
        for output in outputs
    }
    described = [set(entries) for entries in conditions.values() if entries]
    shared_conditions = set.intersection(*described) if described else set()
    for output in outputs:
        is_first_row = True
        for index, certificate in enumerate(certificates):
            cases = [grouped_cases[index].get(split, {}).get(output) for split in splits]
            if not any(cases):
                continue
            distinctions = ", ".join(
                text
                for text in conditions[index, output]
                if is_compared and text and text not in shared_conditions
            )
            spec_cell = [certificate.name, render_subtext(distinctions) if distinctions else None]
            yield render_row(
                render_tag("b", output) if is_first_row else "",
                *[spec_cell] * has_spec_column,
                _render_interval(certificate, output),
                *(_render_coverage(certificate, case, is_compared) for case in cases),
                css_class="first" if is_first_row else None,
                labels=[
                    "",
                    *[""] * has_spec_column,
                    "",
                    *(f"Coverage of {split}" for split in splits),
                ],
            )
            is_first_row = False


def _render_split_heading(certificates: list[Certificate], split: str) -> Content:
    """The row counts differ if the specs exclude different rows."""
    descriptions, sizes = [], []
    for certificate in certificates:
        for case, metrics in certificate.coverage_cases:
            if case.split == split:
                descriptions.append(scope.get_split_description(certificate, split))
                sizes.append((metrics.row_count, metrics.group_count or 0))
    size = format_sample_size(*max(sizes))
    if (min_row_count := min(sizes)[0]) < max(sizes)[0]:
        size = f"{min_row_count:,} to {size}"
    lines = [*dict.fromkeys(filter(None, descriptions)), size]
    return [f"Coverage of {split}", map(render_subtext, lines)]


def _render_interval(certificate: Certificate, output: str) -> Content:
    if not (entry := widths.get_output_entry(certificate, output)):
        return MISSING if certificate.record_data is None else "All outputs simultaneously"
    example = format_median_example(certificate, output)
    return [example, render_subtext(widths.format_bin_half_widths(entry)) if entry.bins else None]


def _render_coverage(
    certificate: Certificate, coverage_case: scope.CoverageCase | None, include_score: bool
) -> Content:
    if not coverage_case:
        return None  # a narrow screen hides an empty cell
    case, metrics = coverage_case
    coverage = format_coverage(metrics)
    verdict = scope.get_coverage_verdict(certificate, case, metrics)
    if verdict == "pass":
        value = render_tag("b", f"{VERDICT_SYMBOLS['pass']} {coverage}", class_="is-pass")
    elif verdict == "measured":
        label = render_tag("i", "not certified")
        value = render_tag("span", coverage, " ", label, class_="is-measured")
    else:
        text = f"{VERDICT_SYMBOLS[verdict]} {coverage} {verdict}"
        value = render_tag("b", text, class_=f"is-{verdict}")
    lines = []
    if certificate.changes and case.name in certificate.approved_coverages:
        lines.append(f"approved {certificate.approved_coverages[case.name]:.3f}")
    if include_score and metrics.interval_score is not None:
        half_width, score = map(format_number, (metrics.mean_half_width, metrics.interval_score))
        lines.append(f"±{half_width}, score {score}")
    if metrics.simultaneous_coverage is not None:
        lines.append(f"simultaneous {metrics.simultaneous_coverage:.3f}")
    if metrics.weighted_coverage is not None:
        lines.append(f"weighted by value {metrics.weighted_coverage:.3f}")
    if worst_cell := metrics.worst_cell:
        lines.append(f"worst cell {worst_cell.coverage:.3f}, at {worst_cell.description}")
    return [value, map(render_subtext, lines)]
