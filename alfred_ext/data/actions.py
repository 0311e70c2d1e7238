"""ALFRED's twelve actions."""

NAVIGATION = ("MoveAhead_25", "RotateLeft_90", "RotateRight_90", "LookUp_15", "LookDown_15")
INTERACTIONS = (
    "PickupObject",
    "PutObject",
    "OpenObject",
    "CloseObject",
    "ToggleObjectOn",
    "ToggleObjectOff",
    "SliceObject",
)
ACTIONS = NAVIGATION + INTERACTIONS
STOP = "<<stop>>"

ACTION_CATEGORIES = dict.fromkeys(NAVIGATION, "navigation") | dict.fromkeys(INTERACTIONS, "interaction")
