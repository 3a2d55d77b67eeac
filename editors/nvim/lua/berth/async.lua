-- Lets an action read from top to bottom while it waits for the host and the user. An action
-- ends early by throwing a berth.Error, which is shown unless its kind is "cancelled".
local M = {}

---@param message string
---@param kind? string
---@return any # nothing ever; this is so that it can end an expression
function M.fail(message, kind)
  error({ kind = kind or "failed", message = message })
end

---@param action async fun()
---@param on_error? fun(err: berth.Error) by default it is shown
function M.run(action, on_error)
  coroutine.wrap(function()
    local ok, err = xpcall(action, function(cause)
      return type(cause) == "table" and cause or { kind = "internal", message = debug.traceback(tostring(cause), 2) }
    end)
    if not ok then
      (on_error or require("berth.messages").error)(err)
    end
  end)()
end

---Runs work that nobody has asked for, whose failure shows when the user next does the same by hand.
---@param action async fun()
function M.quietly(action)
  M.run(action, function(err)
    if err.kind == "internal" then
      require("berth.messages").error(err)
    end
  end)
end

---Waits until start calls back, which it may do at once, and returns what it passes.
---@async
---@param start fun(done: fun(...))
---@return any ...
function M.await(start)
  local thread, results = coroutine.running(), nil
  start(function(...)
    if not results then
      results = vim.F.pack_len(...)
      if coroutine.status(thread) == "suspended" then
        assert(coroutine.resume(thread))
      end
    end
  end)
  if not results then
    coroutine.yield()
  end
  return vim.F.unpack_len(results or {})
end

---Returns a function that has work done soon: never twice at once, and again if it is called meanwhile.
---@param delay integer milliseconds
---@param work async fun()
---@return fun()
function M.coalesce(delay, work)
  local busy, due = false, false
  return function()
    due = true
    if busy then
      return
    end
    busy = true
    M.run(function()
      while due do
        M.await(function(done)
          vim.defer_fn(done, delay)
        end)
        due = false
        M.await(function(done)
          M.quietly(function()
            local ok, err = pcall(work)
            vim.schedule(done)
            if not ok then
              error(err, 0)
            end
          end)
        end)
      end
      busy = false
    end)
  end
end

return M
