// Makes a sandbox's text safe to show. It knows nothing of the editor, so that it can be tested alone.
import type { CheckResult, Run, RunEvent } from "./protocol";

/* eslint-disable no-control-regex -- control characters are the subject */
const escapeSequence = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]P^_X][^\x07\x1b\n]*(?:\x07|\x1b\\)/g;
// The rest are those that reorder or break a line, with which a name could pose as another.
const control = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g;
/* eslint-enable no-control-regex */

/** Spells out control characters but for newlines and tabs, and drops nothing. */
export function visible(text: string): string {
  return text.replaceAll("\r\n", "\n").replace(control, (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** A program's output without its terminal escapes. */
export function printable(output: string): string {
  return visible(output.replace(escapeSequence, "").replace(/\r\n?/g, "\n"));
}

/** One line in which the editor finds no `[link](command:...)` and no `$(icon)`. A zero-width space parts each. */
export function inert(text: string, limit = 1000): string {
  const line = visible(text.slice(0, limit)).replace(/[\n\t]+/g, " ");
  return line.replace(/([\]$])\(/g, "$1\u200b(") + (text.length > limit ? "…" : "");
}

export function count(number: number, noun: string): string {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

/** The first few items, and how many more there are. */
export function few(items: readonly string[], limit: number): string[] {
  return items.length > limit ? [...items.slice(0, limit), `and ${items.length - limit} more`] : [...items];
}

export function withHint(message: string, hint: string | undefined): string {
  return hint ? `${message.replace(/\.$/, "")}. ${hint.charAt(0).toUpperCase()}${hint.slice(1)}` : message;
}

/** What a run's transcript shows of an event, if anything. */
export function renderEvent({ type, text = "", tool = "", failed, exitCode, check, iteration, result }: RunEvent): string | undefined {
  switch (type) {
    case "text":
    case "log":
      return text;
    case "prompt":
      return `prompt: ${brief(text)}`;
    case "toolCall":
      return `> ${tool} ${brief(text)}`;
    case "toolResult":
      return `< ${failed ? `failed${exitCode ? ` with ${exitCode}` : ""}: ` : ""}${brief(text)}`;
    case "checking":
      return `checking: ${brief(text.replaceAll("\n", "; "))}`;
    case "check":
      return check && renderCheck(check);
    case "iteration":
      return iteration > 1 ? `\n== iteration ${iteration}` : undefined;
    case "retry":
    case "notice":
      return `berth: ${text}`;
    case "finished":
      return result && summary(result);
    // The summary has both.
    case "usage":
    case "error":
      return undefined;
  }
}

function brief(text: string): string {
  return inert(printable(text), 200);
}

function renderCheck({ command, exitCode, output = "" }: CheckResult): string {
  return exitCode === 0 ? `check passed: ${brief(command)}` : `check failed with ${exitCode}: ${brief(command)}\n${output}`.trimEnd();
}

function summary(run: Run): string {
  const { inputTokens, outputTokens, cacheReadTokens = 0, cacheWriteTokens = 0, costUsd } = run.usage;
  const input = inputTokens + cacheReadTokens + cacheWriteTokens;
  const facts = [
    `${run.status === "needsInput" ? "needs input" : run.status} after ${Math.round((Date.parse(run.endedAt ?? run.startedAt) - Date.parse(run.startedAt)) / 1000)} s`,
    count(run.commits.length, "commit"),
    input + outputTokens > 0 && `${input} tokens in, ${outputTokens} out`,
    costUsd && `$${costUsd.toFixed(2)}`,
  ];
  const commits = run.commits.map(({ sha, subject }) => `   ${sha.slice(0, 8)} ${subject}`);
  const reasons = [run.error && withHint(run.error, run.hint), run.question].filter(Boolean);
  return ["", `== ${facts.filter(Boolean).join(", ")}`, ...commits, ...reasons].join("\n");
}
