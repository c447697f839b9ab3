name: Certify the surrogates

on:
  push:
    paths:
      - specs/**
      - fixtures/**
      - reports/approved/**
      - verification/**
      - conftest.py
      - pyproject.toml
      - .python-version
      - Makefile
      - .github/workflows/certify.yml
  pull_request:
    paths:
      - specs/**
      - fixtures/**
      - reports/approved/**
      - verification/**
      - conftest.py
      - pyproject.toml
      - .python-version
      - Makefile
      - .github/workflows/certify.yml
  workflow_dispatch:

permissions:
  contents: read

jobs:
  certify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Run the gate
        run: make certify ARGS=--junitxml=reports/junit.xml
      - name: Post the summary
        if: ${{ !cancelled() && hashFiles('reports/summary.md') != '' }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Attach the report
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: conformal-report
          path: reports/
