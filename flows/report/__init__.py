"""The HTML report: `page` says what it is made of, `charts` draws, and each stage has a module that describes it."""
