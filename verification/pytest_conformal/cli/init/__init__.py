"""`pytest-conformal init`. No file is written until the spec has been validated."""

from argparse import Namespace
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import numpy as np

from pytest_conformal.cli.init import columns, scaffold
from pytest_conformal.cli.init.columns import ColumnRoles
from pytest_conformal.cli.init.dependencies import find_job_dependencies
from pytest_conformal.cli.init.draft import SPECS_PATH, SpecDraft, parse_transforms
from pytest_conformal.cli.init.model_source import identify_stored_model, load_model_source
from pytest_conformal.cli.init.tables import ColumnArrays, TableProfile, resolve_tables
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.files import format_path
from pytest_conformal.io.names import strip_unit
from pytest_conformal.io.tables import ColumnRequest
from pytest_conformal.models.predictor import Predictor
from pytest_conformal.plugin.discovery import SPEC_SUFFIXES
from pytest_conformal.spec.loading import load_spec
from pytest_conformal.stats.independence import is_group_id_name
from pytest_conformal.stats.rank import (
    compute_default_required_coverage,
    compute_min_calibration_size,
)
from pytest_conformal.stats.sample_size import SampleSize, compute_demonstrable_coverage

_CONFIDENCE = Fraction(9, 10)
_HELD_OUT_ROLES = ("calibration", "test")


@np.errstate(all="ignore")  # the model is called on columns that may not be its inputs
def run_command(options: Namespace) -> None:
    model = (
        identify_stored_model(options.stored)
        if options.stored
        else load_model_source(options.model, options.takes)
    )
    name = options.name or (model.paths[0].stem if model.paths else "model")
    _raise_if_name_exists(name)
    draft = SpecDraft(name, model, resolve_tables(options), options.takes, model_files=model.paths)
    assumptions = [
        f"Assumed that the {role} rows are those where {table.split_column} is "
        f"{table.split_values[0]}."
        for role, table in draft.tables.items()
        if table.split_column and not getattr(options, role)
    ]
    roles, sample = _assign_column_roles(draft, options, assumptions)
    predictor = None if model.is_stored else columns.build_predictor(model, roles, sample)
    if predictor:  # raises if the model rejects these columns
        predictor.predict(columns.select_complete_rows(roles, sample)[0])
    _configure_columns(draft, roles, sample, options, assumptions)
    profiles = _configure_missing_values(draft, predictor, assumptions)
    _configure_required_coverage(draft, profiles, assumptions)
    if predictor:
        draft.model_files = [] if model.kind == "onnx" else list(predictor.dependencies.files[1:])
    files = {draft.path: draft.render_yaml().encode()}
    table_paths = [path for table in draft.tables.values() for path in table.paths]
    packages = predictor.dependencies.packages if predictor else {}
    dependencies = find_job_dependencies(model.kind, packages, table_paths)
    files |= scaffold.build_missing_files(options.ci, dependencies)
    written_paths = scaffold.write_new_files(files)

    print(*assumptions, *(f"Wrote {format_path(path)}" for path in written_paths), sep="\n")
    if options.ci != "none":
        local_paths = [path for path in table_paths if isinstance(path, Path)]
        required_paths = [*model.paths, *draft.model_files, *local_paths, *written_paths]
        for notice in scaffold.iter_ci_notices(required_paths, dependencies):
            print(notice)
    if (reports_directory := scaffold.find_reports_directory()).parent.name:
        print(
            f"With your pytest configuration, reports are written to {reports_directory}. "
            "Pass that to `approve --reports`."
        )
    print("Next: pytest verification/")


def _raise_if_name_exists(name: str) -> None:
    for path in sorted(SPECS_PATH.rglob("*")):
        if path.suffix.lower() not in SPEC_SUFFIXES:
            continue
        existing_names = [path.stem]
        with suppress(InputError):
            existing_names.append(load_spec(path).spec.name)
        if name.casefold() in map(str.casefold, existing_names):
            raise InputError(
                f"{path} already has the name '{name}'. Pass a different --name.",
                code="init-duplicate-name",
            )


def _assign_column_roles(
    draft: SpecDraft, options: Namespace, assumptions: list[str]
) -> tuple[ColumnRoles, ColumnArrays]:
    """Set `draft.group`, and return the inputs and outputs with a sample of calibration rows."""
    calibration, test = (draft.tables[role] for role in _HELD_OUT_ROLES)
    header, is_stored = calibration.column_names, draft.model.is_stored
    shared_names = [name for name in header if name in test.column_names]
    explicit_roles = ColumnRoles(
        columns.split_column_names(options.inputs, shared_names),
        columns.split_column_names(options.outputs, shared_names),
    )
    declared = columns.match_declared_columns(draft.model, shared_names)
    known = ColumnRoles(
        explicit_roles.inputs or declared.inputs, explicit_roles.outputs or declared.outputs
    )
    if conflicts := [name for name in known.inputs if name in known.outputs]:
        raise InputError(
            f"'{conflicts[0]}' cannot be both an input and an output. "
            "Pass disjoint --inputs and --outputs.",
            code="init-label-as-input",
        )
    if is_stored and not known.outputs:
        raise InputError(
            "--stored requires a prediction column, but the tables have none. "
            "For a label column y, name it y_pred.",
            code="init-no-stored-predictions",
        )

    group_column = None if options.group == "none" else options.group
    metadata_names = [name for name in (group_column, calibration.split_column) if name is not None]
    used_names = calibration.resolve_column_names((*known.inputs, *known.outputs, *metadata_names))
    group_names = [
        name for name in shared_names if name not in used_names and is_group_id_name(name)
    ]
    draft.group = options.group or next(iter(group_names), None)
    is_resolved = known.outputs and (known.inputs or is_stored)
    unassigned_names = [
        name
        for name in shared_names
        if not (is_resolved or name in used_names or name in group_names or name.endswith("_pred"))
    ]
    request = ColumnRequest(
        tuple(known.outputs), numeric_or_categorical=(*known.inputs, *unassigned_names)
    )
    try:
        sample = calibration.read_sample(request)
    except InputError as error:
        hint = "Name the columns with --inputs and --outputs, and any row dimensions with --rows."
        message = f"{error} {hint}" if unassigned_names else str(error)
        raise InputError(message, code=error.code) from None
    roles = known
    if not is_resolved:
        roles = columns.infer_column_roles(draft.model, known, unassigned_names, sample)

    for role, names in vars(roles).items():
        if names and not getattr(explicit_roles, role):
            reason = "whose predictions are stored" if is_stored else "as the model names them"
            reason = reason if getattr(declared, role) else "in the table's order"
            assumptions.append(f"Assumed {role} {format_list(names, 50)}, {reason}.")
    if not draft.group:
        assumptions.append(
            "Assumed independent rows. If they are grouped, add `group: COLUMN` to each table."
        )
    elif not options.group:
        assumptions.append(
            f"Assumed that {draft.group} contains group ids. If it does not, set `group: none`."
        )
    assumptions.append("Assumed that the test table is exchangeable with the calibration table.")
    return roles, sample


def _configure_columns(
    draft: SpecDraft,
    roles: ColumnRoles,
    sample: ColumnArrays,
    options: Namespace,
    assumptions: list[str],
) -> None:
    """Set `draft.inputs` and `draft.outputs`."""
    categorical = [name for name in roles.inputs if sample[name].dtype == object]
    draft.inputs = {
        name: {"type": "category"} if name in categorical else {} for name in roles.inputs
    }
    if categorical:
        assumptions.append(
            f"Assumed categorical inputs, passed as strings: {format_list(categorical, 50)}."
        )
    if is_stored := draft.model.is_stored:
        result_names = [strip_unit(name) for name in draft.tables["calibration"].column_names]
    else:
        result_names = draft.model.get_result_names(columns.select_complete_rows(roles, sample)[0])
    for output, transform in parse_transforms(options.transform, roles.outputs).items():
        components = columns.match_components(
            output, roles.outputs, result_names, is_stored=is_stored
        )
        if transform != "identity":  # the std would have to be in transformed units
            components.pop("std", None)
        draft.outputs[output] = {"transform": transform} | components
        if components:
            clauses = (f"{name} is the {component}" for component, name in components.items())
            assumptions.append(f"Assumed for {output} that {format_list(clauses)}.")


def _configure_missing_values(
    draft: SpecDraft, predictor: Predictor | None, assumptions: list[str]
) -> list[TableProfile]:
    """Allow or drop each column's missing values, and profile the held-out rows that remain."""
    categorical = tuple(name for name, settings in draft.inputs.items() if "type" in settings)
    numeric = tuple(name for name in (*draft.inputs, *draft.outputs) if name not in categorical)
    request = ColumnRequest(numeric, categorical)
    group_column = None if draft.group == "none" else draft.group
    tables = [draft.tables[role] for role in _HELD_OUT_ROLES]
    profiles = [table.compute_profile(request, group_column) for table in tables]
    incomplete_rows = profiles[0].incomplete_rows | profiles[1].incomplete_rows
    nullable_names = [
        name
        for name in draft.inputs
        if name in incomplete_rows and _can_predict(predictor, draft, incomplete_rows[name])
    ]
    if nullable_names:
        profiles = [
            table.compute_profile(request, group_column, nullable_names) for table in tables
        ]
        for name in nullable_names:
            draft.inputs[name]["missing"] = "allow"
        assumptions.append(
            f"Assumed that the model supports missing values in {format_list(nullable_names, 50)}."
        )
    if required_names := [name for name in incomplete_rows if name not in nullable_names]:
        draft.drop_missing = True
        assumptions.append(
            f"Assumed that rows with missing values in {format_list(required_names, 50)} "
            "are to be dropped."
        )
    return profiles


def _can_predict(predictor: Predictor | None, draft: SpecDraft, row: ColumnArrays) -> bool:
    if not predictor:
        return True
    with suppress(InputError):
        predictions = predictor.predict({name: row[name] for name in draft.inputs})
        return all(np.isfinite(values).any() for values in predictions.values())
    return False


def _configure_required_coverage(
    draft: SpecDraft, profiles: list[TableProfile], assumptions: list[str]
) -> None:
    """Set `draft.required_coverage` from the sample sizes. It must not depend on any residual."""
    calibration, test = (
        SampleSize.from_counts(profile.row_count, len(profile.group_names), _CONFIDENCE)
        for profile in profiles
    )
    sizes = (
        f"{calibration.count:,} calibration {calibration.unit} and {test.count:,} test {test.unit}"
    )
    coverage = 0.0
    if profiles[0].row_count >= compute_min_calibration_size(_CONFIDENCE) and profiles[1].row_count:
        coverage = compute_demonstrable_coverage(_CONFIDENCE, calibration, test, len(draft.outputs))
    if not coverage:
        raise InputError(
            f"{sizes} give no positive coverage lower bound. Add rows or groups: "
            "`pytest-conformal plan` computes how many.",
            code="init-tables-too-small",
        )
    if coverage < (default_coverage := compute_default_required_coverage(_CONFIDENCE)):
        draft.required_coverage = coverage
        assumptions.append(
            f"Set `demonstrate: {coverage:g}`, from the sample sizes only: {sizes} can demonstrate "
            f"that coverage, but not the default of {default_coverage:g}."
        )
