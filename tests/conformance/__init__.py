"""One suite that holds every back end of the C ABI against NumPy's stable sort and float64."""
