//! The files and environment that a configuration is read from.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::error::{ConfigError, KeyPath, Problem};
use super::{Config, resolve, yaml};

const MIB: u64 = 1 << 20;
const MAX_CONFIG_SIZE: u64 = 4 * MIB;
const MAX_NAMED_FILE_SIZE: u64 = 128 * MIB;

/// One reading of a configuration. It remembers each file that it tried, found or not.
#[derive(Clone, Debug)]
pub(crate) struct Inputs {
    name: String,
    path: Option<PathBuf>,
    text: String,
    files: Stamps,
}

/// Files, each with its identity, size and times, or None if it is not there.
///
/// The time of the last change of status cannot be set back, so a save that keeps the size and
/// the modification time shows too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamps(Vec<(PathBuf, Option<[i64; 7]>)>);

impl Stamps {
    fn add(&mut self, path: PathBuf) {
        let stamp = path.metadata().ok().map(|file| {
            let [device, inode, size] = [file.dev(), file.ino(), file.size()].map(u64::cast_signed);
            [device, inode, size, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]
        });
        self.0.push((path, stamp));
    }

    /// The same files as they are now.
    pub fn again(&self) -> Self {
        let mut now = Self::default();
        self.0.iter().for_each(|(path, _)| now.add(path.clone()));
        now
    }
}

impl Inputs {
    pub fn file(path: &Path) -> Self {
        Self { path: Some(path.into()), ..Self::text(&path.display().to_string(), "") }
    }

    /// YAML that is in no file. `name` stands for it in errors.
    pub fn text(name: &str, text: &str) -> Self {
        Self { name: name.into(), path: None, text: text.into(), files: Stamps::default() }
    }

    /// Reads and checks the configuration. `handlers` are those registered from Rust.
    ///
    /// Settings that need a restart keep the values that they have in `running`, with a warning.
    pub fn load(
        &mut self,
        handlers: &[&str],
        running: Option<&Config>,
    ) -> Result<Config, ConfigError> {
        self.files = Stamps::default();
        if let Some(path) = self.path.clone() {
            let text = self.read_limited(path, MAX_CONFIG_SIZE);
            self.text =
                text.map_err(|cause| self.error(KeyPath::default().problem(cause), None))?;
        }
        let file = yaml::parse(&self.text).map_err(|(problem, line)| self.error(problem, line))?;
        resolve::config(file, handlers, running, self).map_err(|problem| self.place(problem))
    }

    /// The files that the last [`Self::load`] depended on, as they were just before it read them.
    pub fn stamps(&self) -> &Stamps {
        &self.files
    }

    /// Gives a problem its file and line.
    pub fn place(&self, problem: Problem) -> ConfigError {
        self.error(problem, None)
    }

    fn error(&self, problem: Problem, line: Option<usize>) -> ConfigError {
        let line = line.or_else(|| yaml::line_of(&self.text, &problem.path));
        let line = line.filter(|_| self.path.is_some() || self.text.contains('\n'));
        ConfigError { file: self.name.clone(), line, problem }
    }

    /// A path from the file, which is relative to the file's folder.
    pub(super) fn locate(&self, path: &str, at: &KeyPath) -> Result<PathBuf, Problem> {
        Ok(self
            .path
            .as_deref()
            .and_then(Path::parent)
            .unwrap_or(Path::new(""))
            .join(expand(path, at)?))
    }

    /// The text of a file that the configuration names at `at`.
    pub(super) fn read(&mut self, path: &str, at: &KeyPath) -> Result<String, Problem> {
        let path = self.locate(path, at)?;
        self.read_limited(path.clone(), MAX_NAMED_FILE_SIZE)
            .map_err(|cause| at.problem(format!("{}: {cause}", path.display())))
    }

    fn read_limited(&mut self, path: PathBuf, max: u64) -> io::Result<String> {
        self.files.add(path.clone());
        let mut bytes = Vec::new();
        File::open(path)?.take(max + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > max {
            return Err(io::Error::other(format!("the file is larger than {} MiB", max / MIB)));
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed {
            let line = 1 + text.split('\u{fffd}').next().unwrap_or("").matches('\n').count();
            return Err(io::Error::other(format!("line {line} is not UTF-8; save it as UTF-8")));
        }
        Ok(text.into_owned())
    }
}

/// Replaces each `${NAME}` with that environment variable.
pub(super) fn expand(text: &str, at: &KeyPath) -> Result<String, Problem> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after.split_once('}').ok_or_else(|| at.problem("`${` has no `}`"))?;
        let value = std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let unset = || at.problem(format!("the environment variable `{name}` is not set"));
        expanded.extend([before, value.ok_or_else(unset)?.trim()]);
        rest = after;
    }
    Ok(expanded + rest)
}
