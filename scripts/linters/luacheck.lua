return {
  std = 'lua51',
  -- What Redis gives a script, and what wrk gives and calls.
  read_globals = { 'redis', 'struct', 'KEYS', 'ARGV' },
  globals = { 'wrk', 'init', 'request', 'done' },
}
