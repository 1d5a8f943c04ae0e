//! From the text of a file to a validated [`Config`].
//!
//! [`yaml`] reads the text into the types of [`file`], which mirror what users write and give the
//! JSON Schema. [`resolve`] then applies inheritance and every check that spans several keys.

mod amount;
mod dubbo;
mod error;
pub(crate) mod file;
mod handlers;
mod inputs;
mod limits;
mod model;
mod resolve;
mod restart;
mod route;
mod scalar;
mod services;
mod shapes;
mod source;
mod template;
mod tiers;
mod yaml;

#[cfg(test)]
mod tests;

pub(crate) use amount::Span;
pub use error::ConfigError;
pub(crate) use error::Problem;
pub(crate) use file::{HeaderStyle, HostHeader, MissingKey, OnFailure};
pub(crate) use inputs::{Inputs, Stamps};
pub(crate) use model::*;
pub(crate) use route::{Route, Segment};
pub(crate) use scalar::{HostPattern, Network, Origin, Scheme, StatusSet};
pub(crate) use source::Source;
pub(crate) use template::{Placeholders, Template};

/// The JSON Schema of the file.
pub(crate) fn schema() -> String {
    format!("{:#}\n", schemars::schema_for!(file::File).as_value())
}
