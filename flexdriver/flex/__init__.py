"""The FlexVolume front end. Only this package knows the call-outs, their options and their paths."""
