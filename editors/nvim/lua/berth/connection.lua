-- One `berth serve`. It knows JSON-RPC, and nothing of what the methods mean.
local async = require("berth.async")

---@class berth.Connection
---@field private rpc table
---@field package pending table<integer, fun(err: berth.Error?, result: any)>
---@field package closed boolean
local Connection = {}
Connection.__index = Connection

---@type berth.Error
local gone =
  { kind = "unavailable", message = "the connection to berth has ended", hint = "`:checkhealth berth` says why" }

---Keeps the order of what arrives, whichever of it this version of Neovim has scheduled already.
---@param handle function
---@return function
local function on_main_loop(handle)
  return function(...)
    (vim.in_fast_event() and vim.schedule_wrap(handle) or handle)(...)
  end
end

---The current directory may be one that a sandbox can write, so a bare name is never looked up there.
---@return string?
function Connection.find_binary()
  local name = vim.fs.normalize(require("berth.config").values.binary)
  if name:find("/") then
    return vim.fn.executable(name) == 1 and vim.fn.fnamemodify(name, ":p") or nil
  end
  return vim
    .iter(vim.split(vim.env.PATH or "", ":"))
    :map(function(dir)
      return dir .. "/" .. name
    end)
    :find(function(path)
      return path:sub(1, 1) == "/" and vim.fn.executable(path) == 1
    end)
end

---@return string
function Connection.binary()
  return Connection.find_binary()
    or error({
      kind = "unavailable",
      message = ("there is no program %q"):format(require("berth.config").values.binary),
      hint = "put berth on your PATH, or name it with require('berth').setup({ binary = ... })",
    })
end

---@param dir string
---@param on_notification fun(method: string, params: any)
---@param on_exit fun()
---@return berth.Connection
function Connection.open(dir, on_notification, on_exit)
  local self = setmetatable({ pending = {}, closed = false }, Connection)
  self.rpc = vim.lsp.rpc.start({ Connection.binary(), "serve" }, {
    notification = on_main_loop(on_notification),
    server_request = function() end,
    on_error = function() end,
    on_exit = vim.schedule_wrap(function()
      local expected = self.closed
      self.closed = true
      for _, finish in ipairs(vim.tbl_values(self.pending)) do
        finish(gone)
      end
      if not expected then
        on_exit()
      end
    end),
  }, { cwd = dir })
  return self
end

---Throws the host's error.
---@async
---@param method string
---@param params? table
---@param on_sent? fun(cancel: fun())
---@return any
function Connection:request(method, params, on_sent)
  local err, result = async.await(function(done)
    local sent, id = false, nil
    local function finish(...)
      self.pending[id or 0] = nil
      done(...)
    end
    if not self.closed then
      sent, id = self.rpc.request(
        method,
        params or {},
        on_main_loop(function(failure, answer)
          finish(failure and vim.tbl_extend("keep", { message = failure.message }, failure.data or {}, gone), answer)
        end)
      )
    end
    if not sent or not id then
      return finish(gone)
    end
    self.pending[id] = finish
    if on_sent then
      on_sent(function()
        self.rpc.notify("$/cancelRequest", { id = id })
        -- Neovim's client drops the reply to a cancelled request.
        finish({ kind = "cancelled", message = method .. " was cancelled" })
      end)
    end
  end)
  if err then
    error(err)
  end
  return result
end

function Connection:close()
  self.closed = true
  self.rpc.notify("exit", {})
end

return Connection
