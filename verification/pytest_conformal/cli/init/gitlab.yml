certify-surrogates:
  image: python:PYTHON
  # pytest-conformal is not on PyPI, so never install it by name. Add here whatever another
  # spec or your own tests in verification/ need.
  script:
    - INSTALL_COMMAND
    - pytest verification/ --junitxml=REPORTS/junit.xml
  artifacts:
    when: always
    paths: [REPORTS/]
    reports:
      junit: REPORTS/junit.xml
