"""Text that must arrive byte for byte."""

AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$(touch pwned)",
    "`x`",
    "a\nSGANG_JOB\nb",
    "",
    "é漢😀",
    "\\",
    "%j",
    ":",
    "--",
    "-n",
]
