-- Pandoc's filter: a page gets its heading as its title, a command gets a copy button, and a public name in the manual
-- links to its entry in the reference.

local function read_anchors()
  local file = assert(io.open(quarto.project.directory .. "/website/_anchors.json"))
  local anchors = quarto.json.decode(file:read("a"))
  file:close()
  return anchors
end

local anchors = quarto.doc.input_file:match("%.md$") and read_anchors() or {}

local function keep(element)
  return element, false -- and do not look inside it
end

return { {
  traverse = "topdown",

  -- The manual is plain Markdown, with no front matter, and Quarto would name each page after its file.
  Pandoc = function(page)
    local first = page.blocks:find_if(function(block) return block.t == "Header" end)
    if first and first.level == 1 and not page.meta.title then page.meta.pagetitle = pandoc.utils.stringify(first) end
    return page
  end,

  Link = keep,
  Header = keep,

  -- Quarto gives a button only to a language that Pandoc knows.
  CodeBlock = function(block)
    if block.classes[1] == "console" then block.classes[1] = "bash" end
    return block
  end,

  -- A plain word such as `score` may be a column or a parameter, so it counts only as a call.
  Code = function(code)
    local name, rest = code.text:match("^([%w_.]+)(.*)$")
    local is_name = name and (rest:match("^%(") or rest == "" and name:match("[%u_]"))
    if is_name and anchors[name] then
      return pandoc.Link(code, "/website/reference.qmd#" .. anchors[name]), false
    end
  end,
} }
