"""What schemathesis loads for `test_description.py`."""

import re

import schemathesis
from schemathesis.specs.openapi.checks import positive_data_acceptance

# The refusals for the rules that JSON Schema cannot state, which the description gives in words.
STATED_IN_WORDS = re.compile(
    r"got `float`|is over \d+ bytes|must divide|is also in `exclude`|progress_pattern"
    r"|later than `starts`|is below `quota_gpus`"
)


@schemathesis.check
def what_is_allowed_is_taken(ctx, response, case):
    if not (response.status_code == 400 and STATED_IN_WORDS.search(response.text)):
        positive_data_acceptance(ctx, response, case)


@schemathesis.hook
def before_call(ctx, case, kwargs):
    """No job ends here, so its output would be followed for ever."""
    if isinstance(case.query, dict) and case.query.get("follow") in (True, "true"):
        case.query["follow"] = "false"
