//! Runs one script in its own Luau state, with no access to files, the network, a clock or a random
//! source.

use std::time::{Duration, Instant};

use hansa_model::ByteSize;
use hansa_model::policy::ScriptsConfig;
use mlua::chunk::ChunkMode;
use mlua::{Function, Lua, LuaOptions, StdLib, Table, Value, VmState};
use nix::time::ClockId;

/// CPU time limit of one call. The step limit normally applies first and is deterministic; the CPU
/// time limit stops a script whose steps are slow built-ins, such as searches of a large table.
const MAX_CPU_TIME: Duration = Duration::from_secs(2);
const MAX_MESSAGE_CHARS: usize = 500;

/// Built-ins that access the host, bypass the sandbox or are nondeterministic.
const REMOVED_GLOBALS: [&str; 8] = [
    "require",
    "loadstring",
    "getfenv",
    "setfenv",
    "print",
    "collectgarbage",
    "gcinfo",
    "newproxy",
];

#[derive(Clone, Copy, Debug)]
pub struct SandboxLimits {
    /// Maximum function calls and loop iterations, for the top-level chunk and for each call.
    pub max_steps: u64,
    pub max_memory: ByteSize,
}

impl From<&ScriptsConfig> for SandboxLimits {
    fn from(scripts: &ScriptsConfig) -> Self {
        Self { max_steps: scripts.max_steps, max_memory: scripts.max_memory }
    }
}

/// A script's error message, prefixed with its path and, if known, the line number.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ScriptError(String);

pub(crate) struct Sandbox {
    path: String,
    source: String,
    limits: SandboxLimits,
    /// Registers the global functions available to this kind of script.
    register_globals: fn(&Lua) -> mlua::Result<()>,
    /// The Luau state, created on first use and recreated after a failure, which may have exhausted
    /// its memory.
    lua: Option<Lua>,
}

/// The remaining step and CPU time budget of the current call.
struct RemainingBudget {
    steps: u64,
    /// The thread's CPU time at which the call must end.
    cpu_deadline: Duration,
    /// The earliest instant at which `cpu_deadline` can be reached, so that most steps need no
    /// system call. `None` once it has been reached.
    next_check: Option<Instant>,
}

impl RemainingBudget {
    fn new(steps: u64) -> Self {
        let next_check = Some(Instant::now() + MAX_CPU_TIME);
        Self { steps, cpu_deadline: get_thread_cpu_time() + MAX_CPU_TIME, next_check }
    }

    fn consume_step(&mut self) {
        self.steps = self.steps.saturating_sub(1);
        let now = Instant::now();
        if self.next_check.is_some_and(|due| due <= now) {
            let remaining = self.cpu_deadline.checked_sub(get_thread_cpu_time());
            self.next_check = remaining.map(|remaining| now + remaining);
        }
    }

    fn is_exhausted(&self) -> bool {
        self.steps == 0 || self.next_check.is_none()
    }
}

fn get_thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .expect("CLOCK_THREAD_CPUTIME_ID is available since Linux 2.6")
        .into()
}

impl Sandbox {
    pub fn new(
        path: &str,
        source: &str,
        limits: SandboxLimits,
        register_globals: fn(&Lua) -> mlua::Result<()>,
    ) -> Self {
        let source = source.trim_start_matches('\u{feff}').into();
        Self { path: path.into(), source, limits, register_globals, lua: None }
    }

    /// Runs `operation` within the sandbox limits, and returns its result and step count.
    pub fn run_operation<T>(
        &mut self,
        operation: impl FnOnce(&Lua) -> mlua::Result<T>,
    ) -> Result<(T, u64), ScriptError> {
        let lua = match self.lua.take() {
            Some(lua) => lua,
            None => self.load_script()?,
        };
        // Luau does not collect garbage on reaching the memory limit, so garbage from earlier calls
        // could fail this one.
        if lua.used_memory() as u64 > self.limits.max_memory.0 / 4 * 3 {
            lua.gc_collect().map_err(|error| self.convert_error(&error))?;
        }
        let result = self.run_with_budget(&lua, operation)?;
        self.lua = Some(lua);
        Ok(result)
    }

    fn load_script(&self) -> Result<Lua, ScriptError> {
        let lua = self.create_lua_state().map_err(|error| self.convert_error(&error))?;
        let chunk = lua.load(&self.source).set_name(format!("={}", self.path));
        self.run_with_budget(&lua, |_| chunk.set_mode(ChunkMode::Text).exec())?;
        Ok(lua)
    }

    fn create_lua_state(&self) -> mlua::Result<Lua> {
        let libraries = StdLib::TABLE | StdLib::STRING | StdLib::MATH | StdLib::UTF8 | StdLib::BIT;
        let lua = Lua::new_with(libraries, LuaOptions::new())?;
        let (globals, math) = (lua.globals(), lua.globals().get::<Table>("math")?);
        for name in REMOVED_GLOBALS {
            globals.set(name, Value::Nil)?;
        }
        for name in ["random", "randomseed"] {
            math.set(name, Value::Nil)?;
        }
        (self.register_globals)(&lua)?;
        lua.sandbox(true)?;
        lua.set_memory_limit(self.limits.max_memory.0.try_into().unwrap_or(usize::MAX))?;
        lua.set_interrupt(|lua| {
            let mut budget = lua.app_data_mut::<RemainingBudget>();
            if let Some(budget) = &mut budget {
                budget.consume_step();
            }
            match budget {
                Some(budget) if !budget.is_exhausted() => Ok(VmState::Continue),
                _ => Err(mlua::Error::runtime("the script exceeded its step or CPU time limit")),
            }
        });
        Ok(lua)
    }

    fn run_with_budget<T>(
        &self,
        lua: &Lua,
        operation: impl FnOnce(&Lua) -> mlua::Result<T>,
    ) -> Result<(T, u64), ScriptError> {
        let steps = self.limits.max_steps;
        lua.set_app_data(RemainingBudget::new(steps));
        let result = operation(lua);
        // Check the budget instead of the error, which the script could have caught with `pcall`.
        match lua.remove_app_data::<RemainingBudget>() {
            Some(budget) if !budget.is_exhausted() => match result {
                Ok(value) => Ok((value, steps - budget.steps)),
                Err(error) => Err(self.convert_error(&error)),
            },
            Some(budget) if budget.steps == 0 => {
                Err(self.build_error(&format!("the script took more than {steps} steps")))
            }
            _ => Err(self.build_error(&format!("the script ran for more than {MAX_CPU_TIME:?}"))),
        }
    }

    fn convert_error(&self, error: &mlua::Error) -> ScriptError {
        match error {
            mlua::Error::CallbackError { cause, .. } => self.convert_error(cause),
            mlua::Error::MemoryError(_) => self.build_error(&format!(
                "the script used more than {} of memory",
                self.limits.max_memory
            )),
            mlua::Error::RuntimeError(message) | mlua::Error::SyntaxError { message, .. } => {
                self.build_error(message.split("\nstack traceback").next().unwrap_or_default())
            }
            other => self.build_error(&other.to_string()),
        }
    }

    pub fn build_error(&self, cause: &str) -> ScriptError {
        let (path, cause) = (&self.path, sanitize_message(cause));
        ScriptError(if cause.starts_with(path) { cause } else { format!("{path}: {cause}") })
    }
}

/// Returns the script's global function `name`, if it is defined.
pub(crate) fn get_global_function(lua: &Lua, name: &str) -> mlua::Result<Option<Function>> {
    Ok(lua.globals().get::<Value>(name)?.as_function().cloned())
}

/// Truncates `text` and replaces control characters, for output to a terminal or log.
pub(crate) fn sanitize_message(text: &str) -> String {
    text.chars().take(MAX_MESSAGE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn script_with_slow_steps_stops_at_cpu_time_limit() {
        let source = "local big = table.create(400000, 1) while true do table.sort(big) end";
        let limits = SandboxLimits { max_steps: u64::MAX, max_memory: ByteSize::from_mib(64) };
        let start_cpu_time = get_thread_cpu_time();
        let error = Sandbox::new("slow.luau", source, limits, |_| Ok(()))
            .run_operation(|_| Ok(()))
            .unwrap_err();
        assert_eq!(error.to_string(), "slow.luau: the script ran for more than 2s");
        assert!(get_thread_cpu_time() - start_cpu_time < 2 * MAX_CPU_TIME);
    }
}
