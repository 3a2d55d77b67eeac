-- The names berth://NAME/PATH, and berth://NAME@base/PATH for a file as it was before the sandbox's work.
local M = {}

---@class berth.Place
---@field name string the sandbox's name or id
---@field path string
---@field base boolean

---@param hex string
---@return string? nil if an escape with these digits stands for itself
local function unescape(hex)
  return string.char(tonumber(hex, 16)):match("[%c%%]")
end

---Escapes control characters, since :mksession would turn what follows a newline into a command.
---@param name string
---@param path string
---@return string
function M.format(name, path)
  local escaped = path
    :gsub("%%(%x%x)", function(hex)
      return unescape(hex) and "%25" .. hex
    end)
    :gsub("%c", function(control)
      return ("%%%02X"):format(control:byte())
    end)
  return ("berth://%s/%s"):format(name, escaped)
end

---@param url string
---@return berth.Place? nil for any other name
function M.parse(url)
  local name, path = url:match("^berth://([^/]*)/?(.*)$")
  local plain = name and name:match("^(.*)@base$")
  return name and { name = plain or name, path = path:gsub("%%(%x%x)", unescape), base = plain ~= nil }
end

return M
