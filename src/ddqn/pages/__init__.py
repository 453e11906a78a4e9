"""Graphs and HTML pages. They read files, and import no torch."""
