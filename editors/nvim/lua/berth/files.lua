-- The buffers berth://NAME/PATH, and berth://NAME@base/PATH for a file as it was before the sandbox's work.
local async = require("berth.async")
local conflict = require("berth.conflict")
local content = require("berth.content")
local messages = require("berth.messages")
local text = require("berth.text")

local M = {}

---@class berth.Place
---@field name string
---@field path string
---@field base boolean

---@class berth.File: berth.Place
---@field project berth.Project
---@field sandbox string its id
---@field hash? string of what was last read or written; nil if there is no file
---@field entries? string[] the name on each line, for a directory
---@field reload fun()
---@field writing? boolean

---@type table<integer, berth.File> by buffer, once it has been read
local open = {}

-- :wq and :e +LINE need the result at once, which a running sandbox gives in a few milliseconds.
-- Past this wait the work goes on in the background.
local BRIEF_MS = 300
-- A write is one frame, in base64.
local MOST_BYTES = 32 * 1024 * 1024

---@param url string
---@return berth.Place
local function parse(url)
  local name, path = url:match("^berth://([^/]*)/?(.*)$")
  local plain = name:match("^(.*)@base$")
  return { name = plain or name, path = path, base = plain ~= nil }
end

---Makes the buffer without a command line, since a sandbox chooses the path.
---@param project berth.Project
---@param name string
---@param path string
---@return integer
function M.buffer(project, name, path)
  local buf = vim.fn.bufadd(("berth://%s/%s"):format(name, path))
  -- Another project may have a sandbox of that name.
  if (vim.b[buf].berth_project or project.dir) ~= project.dir then
    local plain, suffix = name:match("^([^@]*)(.*)$")
    buf = vim.fn.bufadd(("berth://%s%s/%s"):format(assert(project:find(plain)).id, suffix, path))
  end
  vim.b[buf].berth_project = project.dir
  return buf
end

---@param buf integer
---@return berth.File?
function M.of(buf)
  return vim.api.nvim_buf_is_loaded(buf) and open[buf] or nil
end

---@param sandbox berth.Sandbox
---@return boolean
function M.has_any(sandbox)
  return vim.iter(pairs(open)):any(function(buf, file)
    return file.sandbox == sandbox.id and M.of(buf) ~= nil
  end)
end

---@param work async fun()
local function briefly(work)
  local ended = false
  async.run(function()
    work()
    ended = true
  end, function(err)
    ended = true
    messages.error(err)
  end)
  vim.wait(BRIEF_MS, function()
    return ended
  end, 1)
end

---@async
---@param file berth.File
---@param passive boolean
---@return string? bytes nil if there is no file
---@return string? hash
---@return string[]? entries
local function fetch(file, passive)
  local function request(method, more)
    local params = { sandbox = file.sandbox, path = file.path, passive = passive or nil }
    return file.project:request(method, vim.tbl_extend("force", params, more or {}))
  end
  local ok, bytes, hash, entries = pcall(function()
    local info = not file.base and request("fs/stat") or {}
    if (info.targetType or info.type) == "directory" then
      local names = { "../" }
      for _, entry in ipairs(request("fs/list").entries) do
        table.insert(names, entry.name .. ((entry.targetType or entry.type) == "directory" and "/" or ""))
      end
      return table.concat(vim.tbl_map(text.line, names), "\n") .. "\n", nil, names
    end
    local parts, size, first = {}, 0, nil
    repeat
      local part = request("fs/read", { offset = size, base = file.base, length = 1024 * 1024 })
      first, parts[#parts + 1] = first or part, vim.base64.decode(part.data or "")
      size = size + #parts[#parts]
      if size > MOST_BYTES or (info.size or 0) > MOST_BYTES then
        async.fail(file.path .. " is larger than 32 MiB; `berth cp` copies it")
      end
    until part.eof or parts[#parts] == ""
    return table.concat(parts), first.hash
  end)
  if ok then
    return bytes, hash, entries
  end
  local err = bytes --[[@as berth.Error]]
  if err.kind ~= "notFound" or not file.project.sandboxes[file.sandbox] then
    error(err, 0)
  end
end

---@async
---@param buf integer
---@param file berth.File
local function reload(buf, file)
  local before = file.hash
  local bytes, hash, entries = fetch(file, true)
  if M.of(buf) ~= file or hash == file.hash and not (entries or file.base) then
    return
  elseif file.writing or file.hash ~= before then
    return file.reload()
  elseif not file.base and (not bytes or vim.bo[buf].modified) then
    return conflict.flag(buf, bytes and "changed" or "deleted", file.name)
  end
  file.hash, file.entries = hash, entries
  content.set(buf, bytes or "")
  conflict.clear(buf)
end

---@param buf integer
---@param file berth.File
local function map_directory_keys(buf, file)
  local function enter(name)
    local dir = file.path:gsub("(.)/+$", "%1")
    local path = name == "../" and (dir:match("^(.*/).") or "") or (dir == "" and "" or dir:gsub("/?$", "/")) .. name
    vim.api.nvim_win_set_buf(0, M.buffer(file.project, file.name, path))
  end
  vim.keymap.set("n", "<CR>", function()
    enter(file.entries[vim.fn.line(".")])
  end, { buffer = buf, desc = "Open this entry" })
  vim.keymap.set("n", "-", function()
    enter("../")
  end, { buffer = buf, desc = "Go up" })
end

---@param buf integer
function M.read(buf)
  local place, options = parse(vim.api.nvim_buf_get_name(buf)), vim.bo[buf]
  open[buf] = nil
  -- With a buftype, language servers and formatters keep away from what a sandbox has written.
  options.buftype, options.swapfile, options.undofile, options.modeline, options.modifiable =
    "acwrite", false, false, false, false
  briefly(function()
    local project = require("berth.project").current(buf)
    local sandbox = project:find(place.name) or project:request("sandbox/get", { sandbox = place.name })
    local file = vim.tbl_extend("force", place, { project = project, sandbox = sandbox.id }) --[[@as berth.File]]
    local bytes, hash, entries = fetch(file, false)
    if not vim.api.nvim_buf_is_loaded(buf) then
      return
    end
    file.hash, file.entries, open[buf], vim.b[buf].berth_project = hash, entries, file, project.dir
    file.reload = async.coalesce(0, function()
      reload(buf, file)
    end)
    -- The first undo must not empty the buffer.
    local levels = options.undolevels
    options.undolevels = -1
    content.set(buf, bytes or "")
    options.undolevels, options.modifiable = levels, not (place.base or entries)
    conflict.clear(buf)
    if entries then
      map_directory_keys(buf, file)
    else
      vim.api.nvim_buf_call(buf, function()
        options.filetype = vim.filetype.match({ buf = buf, filename = place.path }) or ""
      end)
    end
    require("berth.follow").revise()
  end)
end

---@param buf integer
---@param url string it differs from the buffer's name after `:write OTHER`
---@param force boolean
function M.write(buf, url, force)
  local place, own = parse(url), url == vim.api.nvim_buf_get_name(buf)
  local file = own and M.of(buf) or nil
  if file and (file.path ~= place.path or file.name ~= place.name) then
    file = nil -- it has been renamed
  end
  if place.base or not vim.bo[buf].modifiable and own then
    return messages.error({ kind = "refused", message = url .. " cannot be written" })
  end
  local bytes, tick = content.get(buf), vim.b[buf].changedtick
  briefly(function()
    local project = file and file.project or require("berth.project").current(buf)
    local params = { sandbox = file and file.sandbox or place.name, path = place.path, data = vim.base64.encode(bytes) }
    if not force then
      params.ifHash, params.ifAbsent = file and file.hash, not (file and file.hash)
    end
    local state = file or {}
    state.writing = true
    local ok, result = pcall(project.request, project, "fs/write", params)
    state.writing = false
    if not ok then
      error(
        result.kind == "conflict" and vim.tbl_extend("force", result, { hint = ":w! overwrites it, and :e! takes it" })
          or result,
        0
      )
    end
    state.hash = result.hash
    if own and vim.api.nvim_buf_is_loaded(buf) then
      vim.bo[buf].modified = vim.b[buf].changedtick ~= tick
      conflict.clear(buf)
      if not file and not vim.bo[buf].modified then
        M.read(buf)
      end
    end
    messages.tell(("%s written to %s"):format(place.path, place.name))
  end)
end

---@param sandbox berth.Sandbox
---@param event berth.WatchEvent
function M.follow(sandbox, event)
  for buf, file in pairs(open) do
    if not M.of(buf) then
      open[buf] = nil
    elseif file.sandbox == sandbox.id then
      local path = vim.fs.normalize("./" .. file.path, { expand_env = false })
      local touched = vim.iter(event.changes):any(function(change)
        return change.path == path and (change.hash == nil or change.hash ~= file.hash)
          or file.entries ~= nil and change.kind ~= "changed" and vim.fs.dirname(change.path) == path
      end)
      if event.resync or touched and not file.base then
        file.reload()
      end
    end
  end
end

return M
