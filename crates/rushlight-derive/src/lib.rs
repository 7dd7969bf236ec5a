//! Internal to Rushlight: use `rushlight::nn::Module`, which is both the trait and this macro.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Field, Fields, Ident, LitStr, Result, parse_quote};

/// Implements `Module` for a struct or an enum by listing its fields in the order of declaration.
///
/// A field goes by its name, or by its position in a tuple. The only field of a tuple struct or
/// variant adds no level to paths. `#[module(rename = "name")]` gives a field another name, and
/// `#[module(skip)]` leaves it out.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = syn::parse_macro_input!(input as DeriveInput);
    expand(&input).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(input: &DeriveInput) -> Result<TokenStream> {
    refuse_options(&input.attrs)?;
    let mut listed_types = TokenStream::new();
    let mut arms = Vec::new();
    match &input.data {
        Data::Struct(data) => arms.push(match_arm(quote!(Self), &data.fields, &mut listed_types)?),
        Data::Enum(data) => {
            for variant in &data.variants {
                refuse_options(&variant.attrs)?;
                let name = &variant.ident;
                arms.push(match_arm(quote!(Self::#name), &variant.fields, &mut listed_types)?);
            }
        }
        Data::Union(_) => return Err(Error::new(input.ident.span(), "a union cannot be a module")),
    }

    let mut generics = input.generics.clone();
    for parameter in input.generics.type_params().map(|parameter| &parameter.ident) {
        if mentions(listed_types.clone(), parameter) {
            let bound = parse_quote!(#parameter: ::rushlight::nn::Module);
            generics.make_where_clause().predicates.push(bound);
        }
    }
    let name = &input.ident;
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics ::rushlight::nn::Module for #name #type_generics #where_clause {
            fn visit<'tree>(&'tree self, visitor: &mut ::rushlight::nn::Visitor<'tree>) {
                match *self { #(#arms)* }
            }
        }
    })
}

/// The arm that lists the fields of one struct or variant. Their types go to `listed_types`.
fn match_arm(
    path: TokenStream,
    fields: &Fields,
    listed_types: &mut TokenStream,
) -> Result<TokenStream> {
    let (mut names, mut bindings, mut calls) = (Vec::new(), Vec::new(), Vec::new());
    for (position, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
        let options = Options::of(field)?;
        if options.skip {
            continue;
        }
        field.ty.to_tokens(listed_types);
        let binding = format_ident!("field_{position}", span = field.ty.span());
        bindings.push(quote!(#member: ref #binding));

        let given = options.rename.or_else(|| Some(field.ident.as_ref()?.unraw().to_string()));
        if given.is_none() && fields.len() == 1 {
            calls.push(quote!(::rushlight::nn::Field::flatten(#binding, visitor);));
            continue;
        }
        let name = given.unwrap_or_else(|| position.to_string());
        if name.is_empty() || name.contains('.') {
            let message = format!("the name {name:?} must not be empty or contain a dot");
            return Err(Error::new(field.span(), message));
        }
        if names.contains(&name) {
            return Err(Error::new(field.span(), format!("the name {name:?} is used twice")));
        }
        let method = quote_spanned!(field.ty.span()=> field(#name, #binding));
        calls.push(quote!(visitor.#method;));
        names.push(name);
    }
    Ok(quote!(#path { #(#bindings,)* .. } => { #(#calls)* }))
}

/// What `#[module(..)]` says about a field.
#[derive(Default)]
struct Options {
    skip: bool,
    rename: Option<String>,
}

impl Options {
    fn of(field: &Field) -> Result<Options> {
        let mut options = Options::default();
        for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("module"))
        {
            attribute.parse_nested_meta(|option| {
                if option.path.is_ident("skip") {
                    options.skip = true;
                } else if option.path.is_ident("rename") {
                    options.rename = Some(option.value()?.parse::<LitStr>()?.value());
                } else {
                    return Err(option.error("expected `skip` or `rename = \"name\"`"));
                }
                Ok(())
            })?;
        }
        Ok(options)
    }
}

fn refuse_options(attributes: &[syn::Attribute]) -> Result<()> {
    match attributes.iter().find(|attribute| attribute.path().is_ident("module")) {
        Some(attribute) => Err(Error::new(attribute.span(), "#[module(..)] belongs on a field")),
        None => Ok(()),
    }
}

fn mentions(tokens: TokenStream, name: &Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == *name,
        TokenTree::Group(group) => mentions(group.stream(), name),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_are_compile_errors_that_name_the_cause() {
        let cases: [(DeriveInput, &str); 6] = [
            (
                parse_quote!(
                    struct A {
                        #[module(rename = "a.b")]
                        x: X,
                    }
                ),
                "\"a.b\" must not",
            ),
            (
                parse_quote!(
                    struct A {
                        #[module(rename = "")]
                        x: X,
                    }
                ),
                "\"\" must not",
            ),
            (
                parse_quote!(
                    struct A {
                        x: X,
                        #[module(rename = "x")]
                        y: X,
                    }
                ),
                "\"x\" is used twice",
            ),
            (
                parse_quote!(
                    struct A {
                        #[module(hide)]
                        x: X,
                    }
                ),
                "expected `skip`",
            ),
            (
                parse_quote!(
                    enum A {
                        #[module(skip)]
                        B,
                    }
                ),
                "belongs on a field",
            ),
            (parse_quote!(union A { x: X }), "a union"),
        ];
        for (input, expected) in cases {
            let message = expand(&input).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
