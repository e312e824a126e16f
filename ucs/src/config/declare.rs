//! The macros that declare settings and keyword enums, and the tables that they generate.

use super::Config;
use crate::Result;

/// A struct of settings, declared by [`settings!`](crate::settings).
pub trait Group: Sized {
    /// The settings of this group, to pass to [`Config::load`].
    const TABLE: &'static Table;

    #[doc(hidden)]
    fn read(config: &Config) -> Result<Self>;
}

/// The names, defaults and help of a group of settings. A crate that has settings lists its tables,
/// to be passed to [`Config::load`].
#[derive(Debug)]
pub struct Table {
    #[doc(hidden)]
    pub title: &'static str,
    #[doc(hidden)]
    pub fields: &'static [Field],
}

/// One setting with its type erased. Public only because the macro builds it.
#[doc(hidden)]
#[derive(Debug)]
pub struct Field {
    pub name: &'static str,
    pub default: &'static str,
    pub help: &'static str,
    pub syntax: fn() -> String,
    pub validate: fn(&str) -> Result<(), String>,
}

/// Declares a struct of settings, and implements [`Group`] for it.
///
/// Each field gives its name without `UCX_`, its default as a user would write it, and optionally a
/// check, `fn(&T) -> Result<(), String>`. Its doc comment is the help that users see.
///
/// ```
/// use ucs::config::{Bytes, Config, Group};
///
/// ucs::settings! {
///     /// Settings of the rings.
///     pub struct Rings("Rings") {
///         /// The size of one ring.
///         pub size: Bytes = ("RING_SIZE", "256k", |size| size.within(4096, 1 << 30)),
///     }
/// }
///
/// let mut config = Config::defaults(&[Rings::TABLE]);
/// config.set("RING_SIZE", "1M")?;
/// assert_eq!(config.get::<Rings>()?.size, Bytes(1 << 20));
/// assert!(config.set("RING_SIZE", "1k").is_err());
/// # Ok::<(), ucs::Error>(())
/// ```
#[macro_export]
#[doc(hidden)]
macro_rules! settings {
    (@help doc = $text:expr) => { concat!($text, "\n") };
    (@help $($other:tt)*) => { "" };
    (
        $(#[$meta:meta])*
        $vis:vis struct $group:ident($title:literal) {$(
            $(#[$($attribute:tt)*])*
            $field_vis:vis $field:ident: $type:ty
                = ($name:literal, $default:expr $(, $check:expr)? $(,)?)
        ),* $(,)?}
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug)]
        $vis struct $group {
            $($(#[$($attribute)*])* $field_vis $field: $type,)*
        }

        impl $crate::config::Group for $group {
            const TABLE: &'static $crate::config::Table = &$crate::config::Table {
                title: $title,
                fields: &[$($crate::config::Field {
                    name: concat!("UCX_", $name),
                    default: $default,
                    help: concat!($($crate::settings!(@help $($attribute)*)),*),
                    syntax: <$type as $crate::config::Value>::syntax,
                    validate: |text| {
                        let _value = <$type as $crate::config::Value>::parse(text)?;
                        $(
                            let check: fn(&$type) -> $crate::Result<(), String> = $check;
                            check(&_value)?;
                        )?
                        Ok(())
                    },
                }),*],
            };

            fn read(_config: &$crate::config::Config) -> $crate::Result<Self> {
                Ok(Self { $($field: _config.field($title, concat!("UCX_", $name))?,)* })
            }
        }
    };
}

/// Declares an enum of keywords that can be a setting's value. Keywords match in any case, and the
/// first of each variant is the one printed.
///
/// ```
/// use ucs::config::Value;
///
/// ucs::choice! {
///     /// How a large message moves.
///     pub enum Scheme {
///         /// Whichever is cheapest.
///         Auto = "auto",
///         /// The receiver reads it.
///         Get = "get_zcopy" | "get",
///     }
/// }
///
/// assert_eq!(Scheme::parse("GET"), Ok(Scheme::Get));
/// assert_eq!(Scheme::Get.to_string(), "get_zcopy");
/// ```
#[macro_export]
#[doc(hidden)]
macro_rules! choice {
    (
        $(#[$meta:meta])*
        $vis:vis enum $choice:ident {
            $($(#[$variant_meta:meta])* $variant:ident = $word:literal $(| $alias:literal)*),+ $(,)?
        }
    ) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $(#[$meta])*
        $vis enum $choice {
            $($(#[$variant_meta])* $variant,)+
        }

        impl $crate::config::Value for $choice {
            fn parse(text: &str) -> $crate::Result<Self, String> {
                $(if [$word $(, $alias)*].iter().any(|word| word.eq_ignore_ascii_case(text)) {
                    return Ok(Self::$variant);
                })+
                Err("not a known keyword".into())
            }

            fn syntax() -> String {
                format!("one of {}", [$($word),+].join(", "))
            }
        }

        impl ::std::fmt::Display for $choice {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $word,)+
                })
            }
        }
    };
}
