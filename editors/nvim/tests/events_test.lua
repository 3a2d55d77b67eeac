-- Every type of event that the protocol has is shown in a run's buffer, or is left out on purpose.
local user = require("user")

local schema_file = vim.fs.dirname(arg[1]) .. "/../../../docs/protocol.schema.json"
local types = vim.json.decode(table.concat(vim.fn.readfile(schema_file)))["$defs"].RunEvent.properties.type.enum

local key_for = require("berth.windows").key_for
local next_steps = ("%s reviews the work, and %s merges it"):format(key_for("diff"), key_for("merge"))
local run = { id = "run-1", agent = "agent", sandbox = "fix", status = "succeeded", commits = {} }
-- Each case has an event's members, and the lines that it adds.
local cases = {
  iteration = { { iteration = 2 }, { "== iteration 2" } },
  text = { { text = "one\ntwo" }, { "one", "two" } },
  toolCall = { { tool = "Bash", text = "ls\n  " .. ("é"):rep(200) }, { "> Bash ls " .. ("é"):rep(157) } },
  prompt = { { text = "fix\nit" }, { "prompt: fix it" } },
  toolResult = { { text = "no such\nfile", failed = true, exitCode = 2 }, { "< failed with 2: no such file" } },
  checking = { { text = "make\nmake test" }, { "checking: make; make test" } },
  check = { { check = { command = "make", exitCode = 2, output = "one\n" } }, { "check failed with 2: make", "one" } },
  usage = { { usage = { inputTokens = 1, outputTokens = 2 } }, {} },
  retry = { { text = "rate limited" }, { "rate limited" } },
  error = { { text = "refused" }, { "refused" } },
  log = { { text = "on stderr" }, { "on stderr" } },
  notice = { { text = "from berth" }, { "from berth" } },
  finished = { { result = run }, { "", "succeeded, with 0 commits", next_steps } },
}

local project = { path = vim.fn.getcwd(), sandboxes = {}, runs = {}, request = function() end }
require("berth.output").open(project, run)
local buf, seq = user.buffer("berth-run://run-1"), 0
local function emit(type, members)
  seq = seq + 1
  require("berth.events").emit(
    "RunOutput",
    project,
    vim.tbl_extend("keep", members, { run = run.id, seq = seq, type = type })
  )
end

for _, type in ipairs(types) do
  local members, lines = unpack(cases[type] or error("there is no case for the event type " .. type))
  local before = vim.api.nvim_buf_line_count(buf)
  emit(type, members)
  emit("text", { text = "after " .. type .. "." })
  user.shows(buf, "after " .. type .. ".")
  user.equal(vim.api.nvim_buf_get_lines(buf, before, -2, true), lines)
end

local asking = vim.tbl_extend("force", run, { status = "needsInput", question = "Keep \27[1mit?" })
emit("finished", { result = asking })
user.shows(buf, "needs input, with 0 commits\nKeep it?")
require("berth.notices")
require("berth.events").emit("RunEnd", project, { run = asking })
user.told("agent in fix asks: Keep")
