//! The macro that declares an enum of keywords.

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
