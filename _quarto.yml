project:
  type: website
  output-dir: _site
  render:
    - index.qmd
    - CHANGELOG.md
    - data/README.md
    - docs/*.md
    - /nbs/anchor*.ipynb  # without the slash, its link in uws_crop/starter matches too
    - nbs/results/*.ipynb
    - nbs/lib/**/*.ipynb
    - website/reference.qmd
  resources: [website/*.js]

metadata-files: [website/_sidebar.yml]  # written from website/sidebar.py
ipynb-filters: [website/notebooks.py]
filters: [website/pages.lua]

website:
  title: uws-crop
  search: true
  page-navigation: true
  navbar:
    left:
      - { text: Results, href: nbs/results/crop.ipynb }
      - { text: Manual, href: docs/notebooks.md }
      - { text: Reference, href: website/reference.qmd }
      - { text: Library, href: nbs/lib/tape.ipynb }

format:
  html:
    from: markdown+gfm_auto_identifiers  # so that a link to a heading works here as it does on GitHub
    theme: default
    css: website/style.css
    toc: true
    code-overflow: wrap
    code-copy: true  # always in view, since a phone cannot hover
    grid: { body-width: 950px, margin-width: 200px }
    html-math-method: mathml  # the other methods load scripts from a CDN
    include-in-header: website/head.html
