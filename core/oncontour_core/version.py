"""The product's version, which the build reads from here."""

VERSION = "0.4.0"
