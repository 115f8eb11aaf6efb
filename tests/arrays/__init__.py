"""Tests of ferrostat.numpy and ferrostat.cupy."""
