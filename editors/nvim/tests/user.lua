local M = {}

local TIMEOUT_MS = 60000
local messages, history, questions = {}, {}, {}

vim.notify = function(message, level)
  table.insert(messages, { text = message, level = level })
  table.insert(history, message)
end
vim.ui.select = function(items, options, done)
  table.insert(questions, { prompt = options.prompt, items = items, describe = options.format_item, done = done })
end
vim.ui.input = function(options, done)
  table.insert(questions, { prompt = options.prompt, default = options.default, done = done })
end

function M.history()
  return table.concat(history, "\n")
end

function M.equal(got, want)
  assert(vim.deep_equal(got, want), ("got %s, want %s"):format(vim.inspect(got), vim.inspect(want)))
end

function M.eventually(what, holds)
  local result
  vim.wait(TIMEOUT_MS, function()
    result = holds()
    return result and true or false
  end, 10)
  return result or error("it never happened that " .. (type(what) == "function" and what() or what), 2)
end

---Waits for a message, and takes it.
function M.told(part)
  return M.eventually("the user was told " .. part, function()
    for i, message in ipairs(messages) do
      if message.text:find(part, 1, true) then
        return table.remove(messages, i).text
      end
    end
  end)
end

---Waits for the next question and leaves it open. It returns the choices.
function M.asked(prompt)
  local question = M.eventually("the user was asked " .. prompt, function()
    return questions[1]
  end)
  assert(question.prompt:find(prompt, 1, true), "the question is: " .. question.prompt)
  return vim.tbl_map(question.describe, question.items)
end

---Answers the next question: with the item that has choice, with text, with its default for true, or not at all.
function M.answer(prompt, choice)
  local question = M.eventually("the user was asked " .. prompt, function()
    return table.remove(questions, 1)
  end)
  assert(question.prompt:find(prompt, 1, true), "the question is: " .. question.prompt)
  if question.items and choice then
    local item = vim.iter(question.items):find(function(candidate)
      return question.describe(candidate):find(choice, 1, true) == 1
    end)
    return question.done(assert(item, "there is no choice " .. choice))
  end
  question.done(choice == true and question.default or choice)
end

function M.finish()
  M.equal(#questions, 0)
  for _, message in ipairs(messages) do
    assert(message.level ~= vim.log.levels.ERROR, "an error was shown: " .. message.text)
  end
  assert(not vim.v.errmsg:lower():find("lua"), vim.v.errmsg)
end

---Runs a command on the host, while the editor goes on.
function M.run(...)
  local result
  vim.system({ ... }, {}, function(ended)
    result = ended
  end)
  M.eventually("the command ended", function()
    return result
  end)
  assert(result.code == 0, result.stderr)
  return (result.stdout:gsub("\n$", ""))
end

function M.inside(sandbox, script)
  return M.run("berth", "exec", sandbox, "--", "sh", "-ec", script)
end

function M.inspect(sandbox)
  return vim.json.decode(M.run("berth", "inspect", sandbox, "--json"))
end

function M.text(buf)
  return table.concat(vim.api.nvim_buf_get_lines(buf or 0, 0, -1, true), "\n")
end

function M.buffer(prefix)
  return M.eventually("there was a buffer " .. prefix, function()
    return vim.iter(vim.api.nvim_list_bufs()):rev():find(function(buf)
      return vim.startswith(vim.api.nvim_buf_get_name(buf), prefix) and vim.api.nvim_buf_is_loaded(buf)
    end)
  end)
end

function M.shows(buf, part)
  buf = type(buf) == "string" and M.buffer(buf) or buf == 0 and vim.api.nvim_get_current_buf() or buf
  M.eventually(function()
    return ("%q showed in:\n%s"):format(part, M.text(buf))
  end, function()
    return M.text(buf):find(part, 1, true)
  end)
  return buf
end

---Presses a key on the first line of a buffer that has part.
function M.press(buf, part, key)
  buf = M.shows(buf, part)
  vim.api.nvim_set_current_win(vim.fn.win_findbuf(buf)[1])
  vim.fn.cursor(1, 1)
  vim.fn.search("\\V" .. vim.fn.escape(part, "\\"), "c")
  vim.api.nvim_feedkeys(vim.keycode(key), "x", false)
end

return M
