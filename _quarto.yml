project:
  type: website
  output-dir: _site
  render: [index.qmd, CHANGELOG.md, "docs/*.md", "data/README.md", "nbs/results/*.ipynb", "nbs/lib/**/*.ipynb"]
  resources: [website/plotly.min.js]

ipynb-filters: [website/notebooks.py]

website:
  title: uws-crop
  search: true
  page-navigation: true
  navbar:
    left:
      - { text: Results, href: nbs/results/crop.ipynb }
      - { text: Manual, href: docs/notebooks.md }
      - { text: Library, href: nbs/lib/tape.ipynb }
  sidebar:
    - title: Results
      contents:
        - section: Crop
          contents: [nbs/results/crop.ipynb, nbs/results/long-spans.ipynb, nbs/results/text.ipynb]
        - section: Subspace
          contents: [nbs/results/digits.ipynb, nbs/results/planted.ipynb, nbs/results/models.ipynb, nbs/results/proposals.ipynb]
        - nbs/results/fragments.ipynb
    - title: Manual
      contents:
        - docs/notebooks.md
        - docs/crop.md
        - docs/corpus.md
        - docs/training.md
        - docs/subspace.md
        - docs/scores.md
        - docs/proposals.md
        - docs/filter.md
        - docs/clusters.md
        - docs/formats.md
        - docs/basis-format.md
        - data/README.md
        - docs/speed.md
        - docs/contributing.md
        - CHANGELOG.md
    - title: Library
      collapse-level: 1
      contents:
        - section: The crop core
          contents: [nbs/lib/tape.ipynb, nbs/lib/sampler.ipynb, nbs/lib/policies.ipynb, nbs/lib/anchor.ipynb]
        - { section: Probes, contents: "nbs/lib/probes/*" }
        - { section: Your corpus, contents: "nbs/lib/corpus/*" }
        - { section: The audit, contents: "nbs/lib/audit/*" }
        - { section: Your model, contents: "nbs/lib/anchoring/*" }
        - { section: The test bed, contents: "nbs/lib/testbed/**" }
        - nbs/lib/run_folder.ipynb
        - { section: Subspace, contents: "nbs/lib/subspace/**" }
        - { section: The filter job, contents: "nbs/lib/filtering/*" }
        - { section: Studies, contents: "nbs/lib/studies/**" }
        - { section: Figures, contents: "nbs/lib/figures/*" }
        - { section: Lab, contents: "nbs/lib/lab/**" }

format:
  html:
    from: markdown+gfm_auto_identifiers  # so that a link to a heading works here as it does on GitHub
    theme: default
    css: website/style.css
    toc: true
    code-overflow: wrap
    grid: { body-width: 950px, margin-width: 200px }
    html-math-method: mathml  # the other methods load scripts from a CDN
    include-in-header: website/head.html
