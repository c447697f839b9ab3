name: Certify the surrogates

on: [push, pull_request, workflow_dispatch]

permissions:
  contents: read

jobs:
  certify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "PYTHON"
      # pytest-conformal is not on PyPI, so never install it by name. Add here whatever another
      # spec or your own tests in verification/ need.
      - name: Install
        run: INSTALL_COMMAND
      - name: Run the gate
        run: pytest verification/ --junitxml=REPORTS/junit.xml
      - name: Post the summary
        if: ${{ !cancelled() && hashFiles('REPORTS/summary.md') != '' }}
        run: cat REPORTS/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Attach the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: conformal-report
          path: REPORTS/
