"""The policy: every choice. It reads the draft and changes it only by recording decisions."""

# Raise this with any change that can alter a decision, so that `replay --verify` skips older records.
# On a release, mark it as released in tests/core/policy_digests.json, which then holds its decisions fixed.
POLICY_VERSION = 3
