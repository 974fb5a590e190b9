"""A volume in, lesions out: preparation, window plan, runtime and clean-up."""
