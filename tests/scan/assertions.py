import re


def assert_error(project, code, pattern):
    """Assert that the spec has exactly one error case, with `code` and a matching message."""
    case = project.get_error()
    assert case.code == code, case.message
    assert re.search(pattern, case.message), case.message
