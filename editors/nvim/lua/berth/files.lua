-- The berth:// buffers. Each follows whichever sandbox has its name, as an ordinary buffer follows a path.
local async = require("berth.async")
local conflict = require("berth.conflict")
local content = require("berth.content")
local messages = require("berth.messages")
local text = require("berth.text")
local urls = require("berth.url")

local M = {}

---@class berth.File: berth.Place
---@field project berth.Project
---@field hash? string of what was last read or written; nil if there is no file
---@field entries? string[] the name on each line, for a directory
---@field reload fun()
---@field writes fun()[] the first is under way, and each of the others starts one that waits

---@type table<integer, berth.File> by buffer, once it has been read
local open = {}
---@type table<integer, berth.Place> by buffer, what its latest read is of
local reading = {}

-- :wq and :e +LINE need the result at once, which a running sandbox gives in a few milliseconds.
-- Past this wait the work goes on in the background.
local BRIEF_MS = 300
-- A write is one frame, in base64.
local MOST_BYTES = 32 * 1024 * 1024

---Makes the buffer without a command line, since a sandbox chooses the path.
---@param project berth.Project
---@param name string
---@param path string
---@return integer
function M.buffer(project, name, path)
  local buf = vim.fn.bufadd(urls.format(name, path))
  -- Another project may have a sandbox of that name.
  if (vim.b[buf].berth_project or project.dir) ~= project.dir then
    local plain, suffix = name:match("^([^@]*)(.*)$")
    buf = vim.fn.bufadd(urls.format(assert(project:find(plain)).id .. suffix, path))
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
    return file.project:find(file.name) == sandbox and M.of(buf) ~= nil
  end)
end

---An error is shown only after the wait, or Neovim would present it as a fault in the autocommand.
---@param work async fun()
local function briefly(work)
  local ended, waiting, failure = false, true, nil
  async.run(function()
    work()
    ended = true
  end, function(err)
    ended, failure = true, err
    if not waiting then
      messages.error(err)
    end
  end)
  vim.wait(BRIEF_MS, function()
    return ended
  end, 1)
  waiting = false
  if failure then
    messages.error(failure)
  end
end

---@async
---@param project berth.Project
---@param file berth.Place
---@param passive boolean
---@return string? bytes nil if there is no file
---@return string? hash
---@return string[]? entries
local function fetch(project, file, passive)
  local function request(method, more)
    local params = { sandbox = file.name, path = file.path, passive = passive or nil }
    return project:request(method, vim.tbl_extend("force", params, more or {}))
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
  if err.kind ~= "notFound" or not project:find(file.name) then
    error(err, 0)
  end
end

---@async
---@param buf integer
---@param file berth.File
local function reload(buf, file)
  local before = file.hash
  local bytes, hash, entries = fetch(file.project, file, true)
  if M.of(buf) ~= file then
    return
  elseif file.writes[1] or file.hash ~= before then
    return file.reload()
  elseif hash == file.hash and not (entries or file.base) then
    return conflict.clear(buf)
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

---With a buftype, language servers and formatters keep away from what a sandbox has written.
---@param buf integer
local function isolate(buf)
  local options = vim.bo[buf]
  options.buftype, options.swapfile, options.undofile, options.modeline = "acwrite", false, false, false
end

---@param buf integer
---@param project berth.Project
---@param place berth.Place
---@return berth.File
local function attach(buf, project, place)
  local file = vim.tbl_extend("force", place, { project = project, writes = {} }) --[[@as berth.File]]
  file.reload = async.coalesce(0, function()
    reload(buf, file)
  end)
  isolate(buf)
  open[buf], vim.b[buf].berth_project = file, project.dir
  require("berth.follow").revise()
  return file
end

---@param buf integer
---@return boolean
local function has_history(buf)
  return vim.fn.undotree(buf).seq_last > 0
end

---One undo brings back what :edit! has dropped, and none empties a buffer that is read for the first time.
---@param buf integer
---@param bytes string
local function fill(buf, bytes)
  local options = vim.bo[buf]
  local levels = options.undolevels
  vim.api.nvim_buf_call(buf, function()
    if has_history(buf) then
      vim.cmd("silent! undojoin")
    else
      options.undolevels = -1
    end
    content.set(buf, bytes)
  end)
  options.undolevels = levels
end

---@param buf integer
function M.read(buf)
  local place, options = assert(urls.parse(vim.api.nvim_buf_get_name(buf))), vim.bo[buf]
  open[buf], reading[buf], options.modifiable = nil, place, false
  isolate(buf)
  briefly(function()
    local project
    local ok, bytes, hash, entries = pcall(function()
      project = require("berth.project").current(buf)
      return fetch(project, place, false)
    end)
    if reading[buf] ~= place or not vim.api.nvim_buf_is_loaded(buf) then
      return
    elseif not ok then
      options.modifiable = has_history(buf) -- an undo needs it
      error(bytes, 0)
    end
    local file = attach(buf, project, place)
    file.hash, file.entries = hash, entries
    fill(buf, bytes or "")
    options.modifiable = not (place.base or entries)
    conflict.clear(buf)
    if entries then
      map_directory_keys(buf, file)
    else
      vim.api.nvim_buf_call(buf, function()
        options.filetype = vim.filetype.match({ buf = buf, filename = place.path }) or ""
      end)
    end
  end)
  -- Another plugin's BufReadCmd may follow and empty the buffer, as Neovim 0.10's does for *.zip.
  local file = M.of(buf)
  local tick = file and vim.b[buf].changedtick
  vim.schedule(function()
    local replaced = M.of(buf) and vim.b[buf].changedtick ~= tick and not options.modified
    if file and replaced and content.get(buf) == "" then
      file.hash = nil
      file.reload()
    end
  end)
end

---A session has only the name of each such buffer, which would pass for an empty file.
function M.read_restored()
  for _, window in ipairs(vim.api.nvim_list_wins()) do
    local buf = vim.api.nvim_win_get_buf(window)
    if urls.parse(vim.api.nvim_buf_get_name(buf)) and not reading[buf] and not vim.bo[buf].modified then
      vim.api.nvim_win_call(window, function()
        M.read(buf)
      end)
    end
  end
end

---Waits for the file's earlier writes, since each is checked against the hash that the last has left.
---@async
---@param project berth.Project
---@param file { name: string, path: string, hash: string?, writes: fun()[] }
---@param bytes string
---@param force boolean
local function store(project, file, bytes, force)
  async.await(function(start)
    table.insert(file.writes, start)
    if #file.writes == 1 then
      start()
    end
  end)
  local params = { sandbox = file.name, path = file.path, data = vim.base64.encode(bytes) }
  if not force then
    params.ifHash, params.ifAbsent = file.hash, not file.hash
  end
  local ok, result = pcall(project.request, project, "fs/write", params)
  file.hash = ok and result.hash or file.hash
  table.remove(file.writes, 1)
  if file.writes[1] then
    file.writes[1]()
  end
  if not ok then
    result.hint = result.kind == "conflict" and ":w! overwrites it, and :e! takes it" or result.hint
    error(result, 0)
  end
end

---@param buf integer
---@param url string it differs from the buffer's name after `:write OTHER`
---@param force boolean
function M.write(buf, url, force)
  local place, own = assert(urls.parse(url)), url == vim.api.nvim_buf_get_name(buf)
  local bytes, tick = content.get(buf), vim.b[buf].changedtick
  if place.base or not vim.bo[buf].modifiable and own then
    return messages.error({ kind = "refused", message = url .. " cannot be written" })
  elseif #bytes > MOST_BYTES then
    return messages.error({ kind = "refused", message = url .. " would be larger than 32 MiB; write it on the host" })
  end
  briefly(function()
    local project = require("berth.project").current(buf)
    local file = own and vim.api.nvim_buf_is_loaded(buf) and (M.of(buf) or attach(buf, project, place))
    store(project, file or { name = place.name, path = place.path, writes = {} }, bytes, force)
    if file and M.of(buf) == file then
      vim.bo[buf].modified = vim.b[buf].changedtick ~= tick
      conflict.clear(buf)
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
    elseif file.project:find(file.name) == sandbox then
      local path = vim.fs.normalize("./" .. file.path, { expand_env = false })
      local touched = vim.iter(event.changes):any(function(change)
        return change.path == path and (not change.hash or change.hash ~= file.hash or vim.b[buf].berth_conflict)
          or file.entries ~= nil and change.kind ~= "changed" and vim.fs.dirname(change.path) == path
      end)
      if event.resync or touched and not file.base then
        file.reload()
      end
    end
  end
end

vim.api.nvim_create_autocmd("BufFilePost", {
  group = vim.api.nvim_create_augroup("berth.files", {}),
  callback = function(event)
    if M.of(event.buf) and not urls.parse(vim.api.nvim_buf_get_name(event.buf)) then
      vim.bo[event.buf].buftype, vim.b[event.buf].berth_project = "", nil
    end
    open[event.buf], reading[event.buf] = nil, nil
  end,
})

return M
