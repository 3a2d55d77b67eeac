local Connection = require("berth.connection")
local text = require("berth.text")

local M = {}

-- berth gives each backend ten seconds.
local TIMEOUT_MS = 60000

function M.check()
  vim.health.start("berth")
  local binary = Connection.find_binary()
  if not binary then
    return vim.health.error(
      ("there is no program %q"):format(require("berth.config").values.binary),
      "put berth on your PATH, or name it with require('berth').setup({ binary = ... })"
    )
  end
  local function run(...)
    return vim.system({ binary, ... }, { text = true }):wait(TIMEOUT_MS)
  end
  vim.health.ok(("%s (%s)"):format(vim.trim(run("version").stdout or ""), binary))
  local doctor = run("doctor", "--json")
  local ok, result = pcall(vim.json.decode, doctor.stdout)
  if not ok then
    return vim.health.error("`berth doctor` has failed", text.lines(vim.trim(doctor.stderr or "")))
  end
  for _, check in ipairs(result.checks) do
    local report = ({ ok = vim.health.ok, warning = vim.health.warn })[check.status] or vim.health.error
    report(text.line(check.name .. ": " .. check.detail), check.hint)
  end
end

return M
