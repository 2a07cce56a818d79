site_name: Joulery
site_dir: build/docs
use_directory_urls: false  # so that the pages open from the file system

theme:
  name: readthedocs
  highlightjs: false  # it loads from a third party

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            members_order: __all__
            show_root_heading: true
            show_signature_annotations: true
            separate_signature: true
            signature_crossrefs: true
            show_source: false
            docstring_options:
              warn_missing_types: false

nav:
  - index.md
  - HPC operators: [walk-hpc.md, batch.md, caps.md, calibration.md, control.md, workflows.md, attribution.md]
  - Fleet engineers: [walk-fleet.md, services.md, prometheus.md, forecast.md, covariates.md, pretrained.md]
  - Energy managers: [walk-energy.md, power.md, site-optimizer.md]
  - Researchers: [walk-research.md, python.md, plugins.md, models.md, sweep.md, popcorns.md, placement.md, ddc.md]
  - Reference: [commands.md, site-file.md, files.md, run-folder.md, report.md, exports.md, operations.md, limits.md]
  - API reference:
      - api/flows.md
      - api/forecast.md
      - api/models.md
      - api/placement.md
      - api/fleet.md
      - api/ddc.md
      - api/batch.md
      - api/workflows.md
      - api/attribution.md
      - api/site.md
  - Development: [architecture.md, benchmarks.md]
